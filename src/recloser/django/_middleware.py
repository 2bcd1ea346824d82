"""The middleware, under WSGI and ASGI."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from .._breaker import Gate, Request
from .._databases.lending.loan import is_abandoned
from .._errors.errors import BreakerError, breaker_error
from .._http.wsgi.request import BlockingRequest
from .._status.route import StatusRoute, status_route
from .._threads.serving import join_pool_early
from . import _guarded_route, _settings, _uncaught
from ._databases import guard_databases
from ._responses import answer_status, refuse, unlogged


class CircuitBreakerMiddleware:
    """Turns breaker errors into responses, guards routes, and serves the status route.

    Its options are Django's settings: `RECLOSER_` and the option's name in capitals.
    """

    sync_capable = async_capable = True
    _has_served = False

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self._options = _settings.current().adapter_options()
        self._status = status_route(self._options)
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        else:
            join_pool_early()
        guard_databases()
        _uncaught.answer_first(self.process_exception)

    def __call__(self, request: HttpRequest) -> Any:
        if not self._has_served:
            _settings.import_views()
            self._options.registry._report_unmatched_overrides()
            self._has_served = True
        return self._serve_async(request) if self._is_async else self._serve(request)

    def process_exception(self, request: HttpRequest, raised: Exception) -> HttpResponseBase | None:
        if is_abandoned():  # The client has already had a 504, so this response is never sent.
            return unlogged(HttpResponse(status=504))
        _guarded_route.note_error(request, raised)
        error = breaker_error(raised)
        return None if error is None else refuse(self._options, request, raised, error)

    def _serve(self, request: HttpRequest) -> HttpResponseBase:
        if status := self._status_for(request):
            return answer_status(status, request)
        served = _BlockingDjangoRequest(request.method, request.path_info, request)
        try:
            if gate := self._gate_for(request):
                return _guarded_route.serve(gate, request, self.get_response)
            return self.get_response(request)
        except BreakerError as error:
            return refuse(self._options, request, error, error)
        finally:
            served.end()

    async def _serve_async(self, request: HttpRequest) -> HttpResponseBase:
        if status := self._status_for(request):
            return await sync_to_async(answer_status)(status, request)
        served = _DjangoRequest(request.method, request.path_info, request)
        try:
            if gate := self._gate_for(request):
                return await _guarded_route.serve_async(gate, request, self.get_response)
            return await self.get_response(request)
        except BreakerError as error:
            return await sync_to_async(refuse)(self._options, request, error, error)
        finally:
            served.end()

    def _status_for(self, request: HttpRequest) -> StatusRoute | None:
        return self._status if self._status and self._status.owns(request.path_info) else None

    def _gate_for(self, request: HttpRequest) -> Gate | None:
        return self._options.routes.match(request.path_info) if self._options.routes else None


class _DjangoRequest(Request):
    @staticmethod
    def pattern_of(source: HttpRequest | None) -> str | None:
        return source and source.resolver_match and f"/{source.resolver_match.route}"


class _BlockingDjangoRequest(_DjangoRequest, BlockingRequest):
    pass
