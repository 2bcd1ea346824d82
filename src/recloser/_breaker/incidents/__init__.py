"""Noticing trouble, and keeping a record of it. Nothing here decides about a call."""
