"""Threads, clocks, event loops and the log. Nothing here knows what a breaker is."""
