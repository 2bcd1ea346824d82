"""Hooks on a library's classes, and tables that say which of its objects they act for.

Nothing of ours is put on a client, so it is copied, pickled and freed as it always was. A hook
goes in when a client first needs it and then stays. For every other object it only calls the
method that it stands in front of.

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
    """What we know of other people's objects, for as long as each of them lives.

    Unlike a `WeakKeyDictionary` it goes by identity, so an object need not be hashable and a proxy
    is not taken for what it wraps. A value that refers to its object keeps both alive for good.
    """

    def __init__(self) -> None:
        self._rows: dict[int, tuple[Value, weakref.ref[Any]]] = {}

    def get(self, owner: object) -> Value | None:
        row = self._rows.get(id(owner))
        return None if row is None else row[0]

    def __setitem__(self, owner: object, value: Value) -> None:
        forget = partial(self._rows.pop, id(owner))  # the dead reference serves as pop's default
        self._rows[id(owner)] = value, weakref.ref(owner, forget)

    def discard(self, owner: object) -> None:
        self._rows.pop(id(owner), None)


# For a method's name and our wrapper, the classes that have been given that hook.
_hooked: dict[tuple[str, Method], weakref.WeakSet[type]] = {}
_lock = threading.RLock()


def hook(
    kind: type, name: str, wrapper: Method, find: Find, releases: str, *, over_patch: bool = False
) -> None:
    """Stand in front of a method of `kind`, and of the subclasses that inherit or call it.

    Call this at every `guard`. It does nothing if the hook is in, and puts back one that was taken
    out with a test's patch. A mock is left alone, since its test still has to reach it. If a class
    and its subclass both have the same hook, only the subclass's acts, so a call through `super()`
    is not wrapped twice.

    Args:
        kind: The library's class.
        name: An ordinary method, blocking or async, which `kind` may inherit.
        wrapper: Called as `wrapper(unguarded, owner, found, *args, **kwargs)`, where `unguarded` is
            the bound method. For an async method it gives something to await. The hook is known by
            it, so it must be the same function each time, and not a new closure or partial.
        find: Takes the object whose method was called, and gives `found`, or None to leave the call
            alone. It is usually a table's `get`.
        releases: The library's releases that are known to have the method, for the error.
        over_patch: Whether to stand in front of a test's patch too, which may never call the hook
            that it replaced. If it does call that, the wrapper runs twice.

    Raises:
        RuntimeError: `kind` has no such method.
    """
    key = name, wrapper
    if _has_hook(kind, key, over_patch) or _is_mock(kind) or _is_mock(type(vars(kind).get(name))):
        return
    require(kind, name, releases)
    with _lock:
        if not _has_hook(kind, key, over_patch):
            _hooked.setdefault(key, weakref.WeakSet()).add(kind)
            wrap = partial(_in_front_of, kind, key, find)
            setattr(kind, name, with_hook(vars(kind).get(name), wrap))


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
            kind = owner if isinstance(owner, type) else type(owner)
            raise RuntimeError(
                f"guard needs {kind.__name__}.{name}, which this release does not have; "
                f"it works with {releases}"
            ) from None


def _is_mock(kind: type) -> bool:
    return hasattr(kind, "assert_called")


def _hooks_in(method: object) -> tuple[tuple[str, Method], ...]:
    """The hooks of ours in a method. Most other tools' wrappers pass this attribute on."""
    found = getattr(method, "_recloser_hooks", ())
    return found if isinstance(found, tuple) else ()  # a mock has every attribute


def _has_hook(kind: type, key: tuple[str, Method], over_patch: bool) -> bool:
    """A patch that lies where the hook was put counts, as it calls the hook or will restore it."""
    method = vars(kind).get(key[0])
    if key in _hooks_in(method):
        return True
    if method is None or kind not in _hooked.get(key, ()):
        return False
    innermost = inspect.unwrap(method, stop=lambda each: key in _hooks_in(each))
    written_in = getattr(innermost, "__qualname__", "").rpartition(".")[0]
    is_patch = all(written_in != base.__qualname__ for base in kind.__mro__)
    return (is_patch and not over_patch) or key in _hooks_in(innermost)


def with_hook(method: Any, wrap: Method) -> Any:
    """Add a hook so that an instrumentor that came first can still be removed, and ours stays.

    An instrumentor removes itself by putting back the `__wrapped__` of what it finds.
    """
    if not hasattr(method, "__wrapped__") or type(method) is MethodType:
        return wrap(method)
    # One that uses wrapt must find its own proxy there, and a proxy calls its `__wrapped__`.
    is_proxy = type(method) is not method.__class__
    outer = method if is_proxy else wrap(method)
    outer.__wrapped__ = with_hook(method.__wrapped__, wrap)
    return outer


def _in_front_of(kind: Any, key: tuple[str, Method], find: Find, method: Any) -> Any:
    """The hook itself. `method` is None if it is inherited, and then it is looked up each time."""
    (name, wrapper), kinds = key, _hooked[key]
    bind = getattr(type(method), "__get__", None)  # a callable object has none, and gets no `self`

    def hooked(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if method is None:
            unguarded = getattr(super(kind, owner), name)
        else:
            unguarded = bind(method, owner, type(owner)) if bind else method
        found = find(owner)
        if found is None or (type(owner) is not kind and _nearest(type(owner), kinds) is not kind):
            return unguarded(*args, **kwargs)
        return wrapper(unguarded, owner, found, *args, **kwargs)

    async def hooked_async(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await hooked(owner, *args, **kwargs)

    model = getattr(kind, name) if method is None else method
    chosen: Any = hooked_async if inspect.iscoroutinefunction(model) else hooked
    # An instrumentor knows its own wrapper by a mark in the function's `__dict__`.
    update_wrapper(chosen, model, updated=("__dict__",) if inspect.isfunction(method) else ())
    chosen._recloser_hooks = (*_hooks_in(method), key)
    return chosen


def _nearest(kind: type, kinds: weakref.WeakSet[type]) -> type | None:
    return next((base for base in kind.__mro__ if base in kinds), None)
