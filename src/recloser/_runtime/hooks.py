"""Hooks on a library's classes, and tables that say which of its objects they act for.

Recloser stores nothing on a client, so the client is copied, pickled and freed as usual. A hook
is installed when a client first needs it and is never removed. For objects that are not guarded,
it only calls the original method.

    def _send(unguarded, client, breaker, /, request, **options): ...

    hook(httpx.Client, "send", _send, guarded.get, "httpx 0.28 and later")
    guarded[client] = breaker
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from functools import partial, update_wrapper
from operator import attrgetter
from types import MethodType
from typing import Any, Generic, TypeVar

Method = Callable[..., Any]
Find = Callable[[Any], Any]
Value = TypeVar("Value")


class Table(Generic[Value]):
    """Maps a library's objects to our values. An entry is removed when its object is collected.

    Unlike a `WeakKeyDictionary` it compares by identity, so an object need not be hashable and a
    proxy differs from what it wraps. A value that refers to its object keeps both alive forever.
    """

    def __init__(self) -> None:
        self._rows: dict[int, tuple[Value, weakref.ref[Any]]] = {}

    def get(self, owner: object) -> Value | None:
        row = self._rows.get(id(owner))
        return None if row is None else row[0]

    def __setitem__(self, owner: object, value: Value) -> None:
        forget = partial(self._rows.pop, id(owner))  # The dead reference becomes pop's default.
        self._rows[id(owner)] = value, weakref.ref(owner, forget)

    def discard(self, owner: object) -> None:
        self._rows.pop(id(owner), None)


# This maps a method's name and our wrapper to the classes that have been given that hook.
_hooked_classes: dict[tuple[str, Method], weakref.WeakSet[type]] = {}
_lock = threading.RLock()


def hook(
    cls: type, name: str, wrapper: Method, find: Find, releases: str, *, over_patch: bool = False
) -> None:
    """Wrap a method of `cls`, including for the subclasses that inherit or call it.

    Call this at every `guard`. It does nothing if the hook is installed, and restores a hook that
    was lost when a test undid its patch. A mock is left alone, since its test still has to reach
    it. If a class and its subclass have the same hook, only the subclass's hook acts, so a call
    through `super()` is not wrapped twice.

    Args:
        cls: The library's class.
        name: An ordinary method, blocking or async, which `cls` may inherit.
        wrapper: Called as `wrapper(unguarded, owner, found, *args, **kwargs)`, where `unguarded` is
            the bound method. For an async method it returns an awaitable. It identifies the
            hook, so it must be the same function each time, and not a new closure or partial.
        find: Takes the object whose method was called and returns `found`, or None to leave the
            call alone. It is usually a table's `get`.
        releases: The library's releases that are known to have the method, for the error.
        over_patch: Whether to wrap a test's patch too, since the patch may never call the hook
            that it replaced. If the patch does call that hook, the wrapper runs twice.

    Raises:
        RuntimeError: `cls` has no such method.
    """
    key = name, wrapper
    if _has_hook(cls, key, over_patch) or _is_mock(cls) or _is_mock(type(vars(cls).get(name))):
        return
    require(cls, name, releases)
    with _lock:
        if not _has_hook(cls, key, over_patch):
            _hooked_classes.setdefault(key, weakref.WeakSet()).add(cls)
            wrap = partial(_make_hook, cls, key, find)
            setattr(cls, name, with_hook(vars(cls).get(name), wrap))


def require(owner: object, names: str, releases: str) -> None:
    """Fail now, and not in an outage, if a library lacks the private parts that we rely on.

    Args:
        owner: A class or an object.
        names: Its attributes, with spaces between them. Each may be dotted.
        releases: The library's releases that are known to have them.
    """
    for name in names.split():
        try:
            attrgetter(name)(owner)
        except AttributeError:
            cls = owner if isinstance(owner, type) else type(owner)
            raise RuntimeError(
                f"guard needs {cls.__name__}.{name}, which this release does not have; "
                f"it works with {releases}"
            ) from None


def _is_mock(cls: type) -> bool:
    return hasattr(cls, "assert_called")


def _hooks_in(method: object) -> tuple[tuple[str, Method], ...]:
    """Return our hooks in a method. Most other tools copy this attribute to their wrappers."""
    found = getattr(method, "_recloser_hooks", ())
    return found if isinstance(found, tuple) else ()  # A mock has every attribute.


def _has_hook(cls: type, key: tuple[str, Method], over_patch: bool) -> bool:
    """A patch over the hook counts, since it calls or restores the hook, unless `over_patch`."""
    method = vars(cls).get(key[0])
    if key in _hooks_in(method):
        return True
    if method is None or cls not in _hooked_classes.get(key, ()):
        return False
    innermost = inspect.unwrap(method, stop=lambda each: key in _hooks_in(each))
    written_in = getattr(innermost, "__qualname__", "").rpartition(".")[0]
    is_patch = all(written_in != base.__qualname__ for base in cls.__mro__)
    return (is_patch and not over_patch) or key in _hooks_in(innermost)


def with_hook(method: Any, wrap: Method) -> Any:
    """Wrap a method so that an earlier instrumentor can still remove itself and leave our hook.

    An instrumentor removes itself by putting back the `__wrapped__` of what it finds.
    """
    if not hasattr(method, "__wrapped__") or type(method) is MethodType:
        return wrap(method)
    # A wrapt instrumentor must find its own proxy on the outside, so we hook only what that calls.
    is_proxy = type(method) is not method.__class__
    outer = method if is_proxy else wrap(method)
    outer.__wrapped__ = with_hook(method.__wrapped__, wrap)
    return outer


def _make_hook(cls: Any, key: tuple[str, Method], find: Find, method: Any) -> Any:
    """Build the hook. For an inherited method, `method` is None and each call looks it up."""
    (name, wrapper), classes = key, _hooked_classes[key]
    bind = getattr(type(method), "__get__", None)  # A callable object has none and gets no `self`.

    def hooked(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if method is None:
            unguarded = getattr(super(cls, owner), name)
        else:
            unguarded = bind(method, owner, type(owner)) if bind else method
        found = find(owner)
        if found is None or (type(owner) is not cls and _nearest(type(owner), classes) is not cls):
            return unguarded(*args, **kwargs)
        return wrapper(unguarded, owner, found, *args, **kwargs)

    async def hooked_async(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await hooked(owner, *args, **kwargs)

    model = getattr(cls, name) if method is None else method
    chosen: Any = hooked_async if inspect.iscoroutinefunction(model) else hooked
    # An instrumentor recognises its own wrapper by a mark in the function's `__dict__`.
    update_wrapper(chosen, model, updated=("__dict__",) if inspect.isfunction(method) else ())
    chosen._recloser_hooks = (*_hooks_in(method), key)
    return chosen


def _nearest(cls: type, classes: weakref.WeakSet[type]) -> type | None:
    return next((base for base in cls.__mro__ if base in classes), None)
