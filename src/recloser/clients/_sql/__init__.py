"""Guarding SQL databases.

`call` and `transaction` hold the rules, and import no database library, so that Django's guard can
use them too. The other modules apply them to a SQLAlchemy engine.
"""
