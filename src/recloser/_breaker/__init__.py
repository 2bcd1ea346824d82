"""One breaker in one process: no framework, no store, no I/O."""
