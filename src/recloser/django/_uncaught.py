"""Errors that no `process_exception` hears of, as from a session or a login in other middleware.

Django makes a 500 of each at once, logs it and mails it, and has no hook for that. So the one
function that does it is wrapped.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.core.handlers import exception as handlers
from django.http import HttpRequest, HttpResponseBase

Handler = Callable[[HttpRequest, Exception], HttpResponseBase | None]

_djangos_own = handlers.response_for_exception


def answer_first(handler: Handler) -> None:
    """Have `handler` asked before Django makes a response of an error, in place of any other."""

    @wraps(_djangos_own)
    def response_for_exception(request: HttpRequest, error: Exception) -> Any:
        response = handler(request, error)
        return _djangos_own(request, error) if response is None else response

    handlers.response_for_exception = response_for_exception
