"""The `recloser` command: a client of the status route."""

import sys

from .._extras import needs

try:
    with needs("cli"):
        from ._commands import main
except ModuleNotFoundError as missing:
    print(f"Error: {missing}", file=sys.stderr)
    sys.exit(2)  # This is the exit code for a usage error.

__all__ = ["main"]
