"""Breakers by name: the registry, families, and configuration from outside the code."""
