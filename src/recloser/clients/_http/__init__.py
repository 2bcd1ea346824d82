"""Guards HTTP clients. The SDK adapters reuse the code here for pools and response bodies."""
