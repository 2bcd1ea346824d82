"""Many processes as one breaker. Each decides from its own memory, and reconciles with a store."""
