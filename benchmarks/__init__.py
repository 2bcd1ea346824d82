"""Measurements. Each module is a command; see the Makefile."""
