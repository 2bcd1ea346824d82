"""Knowing when a migration runs. To build an index takes as long as it takes."""

from functools import cache
from typing import Any


class Migrations:
    """Those of one connection. Each runs inside a schema editor's `with` block."""

    running = 0

    def follow(self, editor: Any) -> Any:
        editor.__class__, editor._recloser = _counted(editor.__class__), self
        return editor


@cache
def _counted(base: Any) -> Any:
    class SchemaEditor(base):  # type: ignore[misc]
        def __enter__(self) -> Any:
            self._recloser.running += 1
            try:
                return super().__enter__()
            except BaseException:
                self._recloser.running -= 1
                raise

        def __exit__(self, *ending: object) -> Any:
            try:
                return super().__exit__(*ending)
            finally:
                self._recloser.running -= 1

    return SchemaEditor
