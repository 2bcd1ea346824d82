"""The status route: who may ask it what, and in which form it answers."""

import hmac
from collections.abc import Generator
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from .._breaker import StoreWait
from .._breaker.reporting.status import describe
from .._breaker.reporting.usage import describe_usage
from .._http.accept import OPENMETRICS, preferred_format
from .._http.options import AdapterOptions
from .._http.replies import Reply, json_reply, problem, reply, retry_after
from .._registry.registry import Registry, RegistrySnapshot
from .._settings import checks
from . import controls, dashboard, document
from .job import Job
from .time_budget import CachedReply, TimeBudget

FORMATS = ("json", "html", "prometheus")
# This header is for sites where a proxy's login already uses Authorization.
TOKEN_HEADER = "X-Recloser-Token"
# Syncing one breaker costs the sharing thread about this many seconds of work.
EXCHANGE_COST = 0.0003
_CHALLENGE = {"WWW-Authenticate": 'Bearer realm="recloser"'}
_VARY = {"Vary": f"Accept, Authorization, {TOKEN_HEADER}"}


class Request(NamedTuple):
    """Headers are latin-1 text, and empty if absent. `path` has no mount prefix."""

    method: str
    path: str
    query: str
    accept: str
    authorization: str
    token: str
    content_length: str


class Question(NamedTuple):
    """All that an answer depends on. `name` is empty for every breaker."""

    name: str
    form: str
    trusted: bool
    detail: bool
    openmetrics: bool


# An adapter drives this generator. When it yields a number, the adapter sends it up to that many
# bytes of the request's body. When it yields anything else, the adapter waits for that and sends
# b"".
Conversation = Generator[StoreWait | Job[Any] | int, bytes, Reply]


class StatusRoute:
    def __init__(self, registry: Registry, path: str, token: str | None, *, private: bool) -> None:
        self.path = path.rstrip("/")
        self._registry, self._private = registry, private
        self._token = token.encode() if token else None
        # The budgets are separate, so that anonymous readers cannot use up an operator's time, nor
        # open dashboards a scraper's.
        self._budgets = {
            (trusted, is_scrape): TimeBudget(registry._orders)
            for trusted in (False, True)
            for is_scrape in (False, True)
        }

    def owns(self, path: str) -> bool:
        return path == self.path or path.startswith(self.path + "/")

    def answer(self, request: Request) -> Conversation:
        return (yield from self._route(request)).to(request.method)

    def _route(self, request: Request) -> Conversation:
        name = request.path[len(self.path) + 1 :]
        if name not in self._registry:
            name = name.removesuffix("/")
        methods = ("GET", "HEAD", "POST") if name and self._token else ("GET", "HEAD")
        if request.method not in methods:
            off = request.method == "POST" and not self._token
            detail = "The controls are off: no token is set." if off else "Use another method."
            return problem(405, detail, {"Allow": ", ".join(methods)})
        if request.method == "POST":
            return (yield from self._control(request, name))
        return (yield from self._read(request, name))

    def _is_trusted(self, request: Request) -> bool:
        # A bare `strip` would also take 0xA0, which can be the last byte of a token's UTF-8.
        scheme, _, given = request.authorization.strip(" \t").partition(" ")
        given = request.token or (given if scheme.lower() == "bearer" else "")
        if self._token is None:
            return False
        return hmac.compare_digest(given.strip(" \t").encode("latin-1", "replace"), self._token)

    def _read(self, request: Request, name: str) -> Conversation:
        query = parse_qs(request.query, keep_blank_values=True)
        form = query.get("format", [""])[-1].strip().lower() or preferred_format(request.accept)
        trusted = self._is_trusted(request)
        if self._private and not trusted:
            # The page holds no data, and is where a person types the token.
            refusal = _unauthorized(request)
            return dashboard.page(refusal.status, _CHALLENGE | _VARY) if form == "html" else refusal
        if form not in FORMATS:
            return problem(400, f"There is no format {form!r}; {checks.nearest(form, FORMATS)}")
        if name and name not in self._registry:
            return _unknown(name)
        if form == "html" and not name:
            return dashboard.page(200, _VARY)
        openmetrics = OPENMETRICS in request.accept.lower()
        question = Question(name, form, trusted, "detail" in query, openmetrics)
        return (yield from self._within_budget(question))

    def _within_budget(self, question: Question) -> Conversation:
        is_scrape = question.form == "prometheus"
        budget = self._budgets[question.trusted, is_scrape]
        answer: Reply | CachedReply | None = budget.cached(question)
        if answer is None:
            spent = 0.0
            if wait := self._registry._sync(question.name):
                spent = EXCHANGE_COST * (1 if question.name else self._registry._size())
                yield wait
            yield (job := budget.job(question, partial(self._reply_to, question, wait), spent))
            answer = job.result
        if isinstance(answer, Reply):
            return answer
        if is_scrape and self._registry._coverage().workers > 1:
            # Another worker may have given higher totals since, and a fall reads as a restart.
            detail = "The metrics are being read too often."
            return problem(429, detail, retry_after(budget.owed))
        return answer.reply._replace(headers=[*answer.reply.headers, ("Age", str(int(answer.age)))])

    def _reply_to(self, question: Question, wait: StoreWait | None) -> Reply:
        name, form, trusted, detail, openmetrics = question
        if form == "prometheus":
            return _metrics(
                self._registry._last_snapshot(name, after=wait), openmetrics=openmetrics
            )
        registry = self._registry._last_snapshot(name, with_keys=trusted)
        answer = document.whole(registry, name, trusted=trusted, detail=detail)
        if not name and (usage := self._registry._usage()) is not None:
            answer["unguarded"] = describe_usage(usage, trusted=trusted)
        if detail:
            answer |= {"controls": self._token is not None, "authorized": trusted}
        if down := list(filter(document.is_down, registry.snapshots)):
            seconds = max(snapshot.retry_after or 0 for snapshot in down)
            return json_reply(503, answer, _VARY | retry_after(seconds))
        return json_reply(200, answer, _VARY)

    def _control(self, request: Request, name: str) -> Conversation:
        if not self._is_trusted(request):
            return _unauthorized(request)
        if name not in self._registry:
            return _unknown(name)
        length, limit = request.content_length.strip(), controls.LARGEST_BODY
        if length and not length.isdecimal():
            return problem(400, "Content-Length is not a number.")
        size = float(length) if length else None  # `int` would refuse thousands of digits.
        wanted = limit + 1 if size is None else int(min(size, limit))
        if (size or 0) > limit or len(body := (yield wanted)) > limit:
            return problem(413, f"The body is over {limit} bytes.")
        try:
            order = controls.parse(body)
            # New settings are added to those in force, which another worker may have just given.
            if order.settings and (wait := self._registry._sync(name)):
                yield wait
            controls.carry_out(order, self._registry[name])
        except ValueError as error:
            return problem(400, str(error))
        if wait := self._registry._sync(name):
            yield wait
        coverage, [snapshot], _ = self._registry._last_snapshot(name, with_keys=True)
        shared = self._registry._is_delivered(name, of_settings=order.action == "configure")
        detail = controls.consequences(order, snapshot, coverage, is_shared=shared)
        answer = {"name": name, "action": order.action, "shared": shared, "detail": detail}
        answer |= document.covering(coverage) | describe(snapshot, trusted=True)
        return json_reply(200, answer)


def _metrics(snapshot: RegistrySnapshot, *, openmetrics: bool) -> Reply:
    try:
        from .prometheus import expose
    except ModuleNotFoundError as error:
        return problem(501, str(error))
    content_type, body = expose(snapshot, OPENMETRICS if openmetrics else "")
    return reply(200, content_type, body, _VARY)


def _unauthorized(request: Request) -> Reply:
    # A browser would take a 401 to mean that its password for the proxy is wrong, and forget it.
    status = 403 if request.authorization.lower().startswith("basic ") else 401
    detail = f"Send the token as Authorization: Bearer <token>, or as {TOKEN_HEADER}: <token>."
    return problem(status, detail, _CHALLENGE)


def _unknown(name: str) -> Reply:
    return problem(404, f"No breaker is registered as {name!r}.")


def status_route(options: AdapterOptions) -> StatusRoute | None:
    if options.status_path is None:
        return None
    return StatusRoute(
        options.registry, options.status_path, options.token, private=options.private
    )
