"""redis-py clients."""
