"""Guards clients of redis-py, and of valkey-py, which has the same names."""
