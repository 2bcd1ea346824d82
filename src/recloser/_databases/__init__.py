"""Databases' transactions and connections, whichever library or breaker they are used with."""
