"""A breaker's settings, and the checks of their values."""
