"""A breaker as its status shows it. Nothing here decides about a call."""
