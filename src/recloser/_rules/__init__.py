"""Decisions with no lock, clock or I/O: each is told the time and the samples."""
