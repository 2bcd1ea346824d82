"""Applies `RECLOSER_ADDRESSES` and `RECLOSER_OBSERVE` from Flask's or Django's settings."""

from collections.abc import Mapping
from contextlib import ExitStack

from .._registry import config
from .._registry.registry import Registry
from .._settings import checks
from . import guard, observe

ADDRESS_KEYS = ("addresses", "observe")


def guard_addresses(registry: Registry, addresses: object, is_observing: object) -> ExitStack:
    """Guard every address, or none if one is wrong. Closing the result removes the guards.

    No error repeats an address, because it may hold a password.
    """
    pairs = {} if addresses is None else addresses
    if not isinstance(pairs, Mapping) or not all(
        isinstance(x, str) for x in (*pairs, *pairs.values())
    ):
        example = {"https://api.stripe.com": "stripe"}
        raise TypeError(f"RECLOSER_ADDRESSES takes addresses and breakers' names, as in {example}")
    with ExitStack() as undo:
        for address, name in pairs.items():
            if "://" in name:
                raise ValueError("RECLOSER_ADDRESSES has each address first, and then its breaker")
            if name not in registry:
                hint = checks.nearest(name, registry)
                raise ValueError(f"RECLOSER_ADDRESSES: RECLOSER_BREAKERS has no {name!r}; {hint}")
            try:
                undo.enter_context(guard(address, registry[name]))
            except (TypeError, ValueError) as error:
                raise type(error)(f"RECLOSER_ADDRESSES, for {name!r}: {error}") from None
        if config.flag("RECLOSER_OBSERVE", is_observing):
            undo.enter_context(observe(registry))
        return undo.pop_all()
