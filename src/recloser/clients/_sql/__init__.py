"""Guarding SQL databases.

`transaction` holds the rules, and imports no database library, so that Django's guard can use it
too. The other modules apply them to a SQLAlchemy engine.
"""
