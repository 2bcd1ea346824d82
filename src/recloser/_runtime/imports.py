"""Runs code when the program imports a library, without importing the library ourselves.

Importing an HTTP client early would load `ssl`, which breaks gevent if it has not patched it yet.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .log import tracebacks

Action = Callable[[ModuleType], object]

_waiting: dict[str, list[Action]] = {}  # The key is the name of the module that they wait for.


def when_imported(name: str, action: Action) -> None:
    """Run `action(module)` now if the module has been imported, or else as soon as it is."""
    if action not in (actions := _waiting.setdefault(name, [])):
        actions.append(action)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if sys.modules.get(name) is not None:
        module = import_module(name)  # This waits if another thread is still importing it.
        for each in _waiting.pop(name, ()):
            each(module)


class _Finder:
    """Lets Python's other finders find a module, and then wraps the loader that they chose."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        # Ask only the later finders. An earlier one may delegate as this does, and call us again.
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        if module.__spec__.loader is self:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in _waiting.pop(module.__name__, ()):
            try:
                action(module)
            except Exception:  # An import may come in the middle of a request, and must not fail.
                tracebacks.exception("Calls through %s cannot be guarded", module.__name__)
