"""What a breaker counts, and how that is shown. Nothing here decides about a call."""
