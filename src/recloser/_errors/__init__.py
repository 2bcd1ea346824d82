"""Recloser's own errors, and what other libraries mean by theirs."""
