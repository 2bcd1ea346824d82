"""`Gate.admit` and `Gate.settle` written out in place, for a plain function's healthy calls.

Calling the two would add a third to what such a call costs. Whatever is not routine goes to them.
tests/core/test_model.py demands the same verdicts with and without this.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from ..gate import Gate
from ..nesting import innermost
from ..outcomes import SUCCESS
from ..permit import Permit
from ..uncounted import QUICK
from .functions import call, call_async, hand_over, is_awaitable

Function = Callable[..., Any]

_innermost, _enter = innermost.get, innermost.set


def guard_function(gate: Gate, fn: Function) -> Function:
    clock, seated, uncounted = gate.clock, gate.in_flight.seated, gate.uncounted
    plain_type: type | None = None  # of an earlier result, which was not awaitable

    def guarded(*args: Any, **kwargs: Any) -> Any:
        nonlocal plain_type
        started, terms, outer = clock(), gate.terms, _innermost()
        if outer is not None and outer.done:
            outer = outer.outer
        if started >= terms.plain_until or (
            outer is not None and (outer.in_call or outer.unpooled_thread != get_ident())
        ):
            if started < terms.refuses_until:
                raise gate.still_open(terms, started)
            permit = gate.admit()
            try:
                return call(permit, (gate, fn, args, kwargs))
            except BaseException:
                permit.done = True
                raise
        permit = Permit()
        permit.terms = terms
        permit.outer = outer
        permit.started = started
        permit.done = False
        try:
            seated.add(permit)
            _enter(permit)
            result = fn(*args, **kwargs) if kwargs else fn(*args) if args else fn()
            if type(result) is not plain_type:
                if is_awaitable(result):
                    return hand_over(permit, result, (gate, fn, args, kwargs))
                plain_type = type(result)
            now = clock()
            if (duration := now - started) <= QUICK and now < permit.terms.plain_until:
                permit.done = True
                uncounted.quick += 1
                uncounted.seconds += duration
                uncounted.latest = now
                seated.discard(permit)
                return result
            gate.settle(permit, SUCCESS, None)
            return result
        except BaseException as error:
            try:
                permit.raised(error)
            finally:
                permit.done = True
            raise

    return guarded


def guard_coroutine_function(gate: Gate, fn: Function) -> Function:
    clock, seated, uncounted = gate.clock, gate.in_flight.seated, gate.uncounted

    async def guarded(*args: Any, **kwargs: Any) -> Any:
        started, terms, outer = clock(), gate.terms, _innermost()
        if outer is not None and outer.done:
            outer = outer.outer
        if started >= terms.plain_until or (outer is not None and outer.in_call):
            return await call_async(await gate.admit_async(), (gate, fn, args, kwargs))
        permit = Permit()
        permit.terms = terms
        permit.outer = outer
        permit.started = started
        permit.done = False
        try:
            seated.add(permit)
            _enter(permit)
            result = await (fn(*args, **kwargs) if kwargs else fn(*args) if args else fn())
        except BaseException as error:
            permit.raised(error)
            raise
        now = clock()
        if (duration := now - started) <= QUICK and now < permit.terms.plain_until:
            permit.done = True
            uncounted.quick += 1
            uncounted.seconds += duration
            uncounted.latest = now
            seated.discard(permit)
        else:
            gate.settle(permit, SUCCESS, None)
        return result

    return guarded
