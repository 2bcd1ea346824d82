"""An unknown error is a failure, so a slip in a test could pass for a library's trouble."""

from tests.errors import verdicts


def raised_by(work, *args, **kwargs):
    """The error, which must be a library's own or a socket's."""
    error = verdicts.raised_by(work, *args, **kwargs)
    if type(error).__module__ == "builtins" and not isinstance(error, OSError | EOFError):
        raise error
    return error
