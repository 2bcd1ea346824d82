"""The options that all four adapters take, checked once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import EllipsisType
from typing import Any, TypedDict

from .._breaker import gate_of
from .._errors.error_log import ErrorLog
from .._errors.errors import BreakerError
from .._registry import config
from .._registry.family import Family
from .._registry.registry import Registry, UnknownBreakerError
from .._settings import checks
from .exception_handlers import log_timeout, unregistered_errors
from .replies import Reply, refusal
from .routes import Routes

STATUS_PATH = "/_breakers"
ANY = "*"


class AdapterKeywords(TypedDict, total=False):
    """The options besides `fallbacks`, whose type depends on the adapter."""

    routes: Mapping[str, str] | None
    status_path: str | None
    token: str | None
    private: bool | None


class AdapterOptions:
    def __init__(
        self,
        registry: Registry,
        fallbacks: Mapping[str, Callable[..., Any]] | None,
        all_registered: bool = True,
        /,
        *,
        routes: Mapping[str, str] | None = None,
        status_path: str | EllipsisType | None = ...,
        token: str | None = None,
        private: bool | None = None,
        **unknown: object,
    ) -> None:
        for option in unknown:
            hint = checks.nearest(option, ["fallbacks", *AdapterKeywords.__annotations__])
            raise TypeError(f"there is no option {option!r}; {hint}")
        if not isinstance(registry, Registry):
            raise TypeError(f"registry takes a recloser.Registry, not {registry!r}")
        self.registry = registry
        self._fallbacks: dict[str, Callable[..., Any]] = {}
        for name, fallback in as_dict("fallbacks", fallbacks).items():
            self.add_fallback(name, fallback)
        gates = {}
        for route, name in as_dict("routes", routes).items():
            self._check_name("routes", name)
            if isinstance(registry._entry(name), Family):
                raise TypeError(f"routes: {name!r} is a family, and a route has no key for it")
            gates[route] = gate_of(registry[name])
        self.routes = Routes(gates) if gates else None
        if status_path is ...:
            typed = config.variable("RECLOSER_STATUS_PATH") or STATUS_PATH
            status_path = config.status_path("RECLOSER_STATUS_PATH", typed)
        if private is None:
            private = config.flag("RECLOSER_PRIVATE", config.variable("RECLOSER_PRIVATE"))
        self.status_path, self.private = status_path, private
        self.token = None if status_path is None else _checked_token(status_path, token, private)
        if all_registered:
            registry._report_unmatched_overrides()

    def add_fallback(self, name: str, fallback: Callable[..., Any]) -> None:
        if name != ANY:
            self._check_name("fallbacks", name)
        if not callable(fallback):
            raise TypeError(f"the fallback for {name!r} must be a function, not {fallback!r}")
        self._fallbacks[name] = fallback

    @contextmanager
    def fallback_or_refusal(
        self,
        raised: Exception,
        error: BreakerError,
        accept: str,
        has_begun: Callable[[], bool] = bool,
    ) -> Iterator[tuple[Callable[..., Any] | None, Reply]]:
        """The fallback to run in the block, if there is one, and what to send if none answers.

        A fallback that raises before its response `has_begun` is logged, and ends the block.

        Args:
            raised: What the app raised, which is `error` or has it inside.
            accept: The request's Accept header.
        """
        self.log_timeout(raised, error)
        fallback = self._fallbacks.get(error.name, self._fallbacks.get(ANY))
        if fallback is not None and error.name in self.registry:
            gate_of(self.registry[error.name]).audience.tell("fallback", error)
        try:
            yield fallback, refusal(error, accept)
        except Exception as fault:
            if has_begun():
                raise
            self._error_log(error).write(f"The fallback for breaker {error.name!r} raised", fault)

    def log_timeout(self, raised: Exception, error: BreakerError) -> None:
        log_timeout(self._error_log(error), raised, error)

    def _error_log(self, error: BreakerError) -> ErrorLog:
        if error.name not in self.registry:
            return unregistered_errors
        return gate_of(self.registry[error.name]).error_log

    def _check_name(self, option: str, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"{option} takes a breaker's name, not {name!r}")
        try:
            self.registry._entry(name)
        except UnknownBreakerError as error:
            raise ValueError(f"{option}: {error}") from None


def _checked_token(path: object, token: str | None, private: bool) -> str | None:
    if not (isinstance(path, str) and path.startswith("/") and path.strip("/")):
        raise ValueError(f"status_path takes a path such as '/_breakers', or None, not {path!r}")
    if token is not None and not isinstance(token, str):
        raise TypeError(f"token takes text, not {type(token).__name__}")
    token = config.variable("RECLOSER_TOKEN") if token is None else token.strip()
    if checks.flag("private", private) and not token:
        raise ValueError("a private status needs a token: pass token=, or set RECLOSER_TOKEN")
    return token


def as_dict(option: str, given: object) -> dict[Any, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{option} takes a dict, not {given!r}")
    return dict(given or {})
