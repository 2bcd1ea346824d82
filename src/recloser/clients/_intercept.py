"""Standing in front of one object's methods. Other objects of its class are left alone."""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from operator import attrgetter
from typing import Any

from .._core.error_readers import class_of

Method = Callable[..., Any]


def intercept(owner: object, name: str, wrapper: Method) -> None:
    """Have a method call `wrapper`, with the method that it replaces in front. Once is enough."""
    own = vars(owner).get(name)
    if getattr(own, "_recloser_wrapper", None) == wrapper:
        return

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        # Looked up each time, because mocks and instrumentation patch the class later.
        return wrapper(own or _from_class(owner, name), *args, **kwargs)

    async def intercepted_async(*args: Any, **kwargs: Any) -> Any:
        return await intercepted(*args, **kwargs)

    method = getattr(owner, name)
    chosen = intercepted_async if inspect.iscoroutinefunction(method) else intercepted
    vars(chosen)["_recloser_wrapper"] = wrapper
    vars(owner)[name] = wraps(method, updated=())(chosen)


def _from_class(owner: object, name: str) -> Any:
    """Bound as Python would bind it, which for a mock is not at all."""
    for kind in type(owner).__mro__:
        if (found := vars(kind).get(name)) is not None:
            bind = getattr(type(found), "__get__", None)
            return bind(found, owner, type(owner)) if bind else found
    raise AttributeError(name)


class Mixin:
    """For short-lived things, which `intercept` would put in a cycle that delays their clean-up."""

    def _unguarded(self, name: str, /, *args: Any, **kwargs: Any) -> Method:
        return partial(getattr(super(), name), *args, **kwargs)


def mix_in(mixin: type, thing: Any, **attributes: object) -> Any:
    theirs: type = type(thing)
    thing.__class__ = _subclass(mixin, theirs)
    vars(thing).update(attributes)
    return thing


@cache
def _subclass(mixin: type, theirs: type) -> type:
    return type(theirs.__name__, (mixin, theirs), {"__module__": theirs.__module__})


def require(owner: object, names: str, releases: str) -> None:
    """Fail now, and not in an outage, if a library lacks the private parts that we rely on."""
    for name in names.split():
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise RuntimeError(
                f"guard needs {class_of(owner).__name__}.{name}, which this release does not have; "
                f"it works with {releases}"
            ) from None
