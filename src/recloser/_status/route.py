"""The status route: who may ask it what, and in which form it answers."""

import hmac
from collections.abc import Generator
from typing import NamedTuple
from urllib.parse import parse_qs

from .._core import checks
from .._core.replication import Wait
from .._core.snapshot import Snapshot
from .._http.options import AdapterOptions
from .._http.replies import Reply, json_reply, problem, reply, retry_after
from .._registry.registry import Registry, RegistrySnapshot
from . import controls, dashboard, document

FORMATS = ("json", "html", "prometheus")
_CHALLENGE = {"WWW-Authenticate": 'Bearer realm="recloser"'}
_VARY = {"Vary": "Accept, Authorization"}


class Request(NamedTuple):
    """Headers are latin-1 text, and empty if absent. `path` has no mount prefix."""

    method: str
    path: str
    query: str
    accept: str
    authorization: str
    content_length: str


# An adapter drives this. For a Wait it waits and sends b"". For a number it sends up to that many
# bytes of the request's body.
Conversation = Generator[Wait | int, bytes, Reply]


class StatusRoute:
    def __init__(self, registry: Registry, path: str, token: str | None, *, private: bool) -> None:
        self.path = path.rstrip("/")
        self._registry, self._private = registry, private
        self._token = token.encode() if token else None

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
        if self._token is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(given.strip(" ").encode("latin-1", "replace"), self._token)

    def _snapshot(self) -> Generator[Wait, bytes, RegistrySnapshot]:
        if wait := self._registry._sync():
            yield wait
        return self._registry._last_snapshot()

    def _read(self, request: Request, name: str) -> Conversation:
        query = parse_qs(request.query, keep_blank_values=True)
        form = query.get("format", [""])[-1].strip().lower() or _preferred(request.accept)
        trusted = self._is_trusted(request)
        if self._private and not trusted:
            # The page holds no data, and is where a person types the token.
            return dashboard.page(401, _CHALLENGE | _VARY) if form == "html" else _unauthorized()
        if form not in FORMATS:
            return problem(400, f"There is no format {form!r}; {checks.nearest(form, FORMATS)}")
        if name and name not in self._registry:
            return _unknown(name)
        if form == "html" and not name:
            return dashboard.page(200, _VARY)
        coverage, snapshots = yield from self._snapshot()
        snapshots = [snapshot for snapshot in snapshots if snapshot.name == name or not name]
        if form == "prometheus":
            return _metrics(RegistrySnapshot(coverage, snapshots), request.accept)
        detail = "detail" in query
        breakers = {r.name: document.describe(r, trusted=trusted, detail=detail) for r in snapshots}
        answer = {"status": document.overall(snapshots), **document.covering(coverage)}
        if detail:
            answer |= {"controls": self._token is not None, "authorized": trusted}
        answer |= {"name": name, **breakers[name]} if name else {"breakers": breakers}
        if down := [snapshot for snapshot in snapshots if document.is_down(snapshot)]:
            wait = max(snapshot.retry_after or 0 for snapshot in down)
            return json_reply(503, answer, _VARY | retry_after(wait))
        return json_reply(200, answer, _VARY)

    def _control(self, request: Request, name: str) -> Conversation:
        if not self._is_trusted(request):
            return _unauthorized()
        if name not in self._registry:
            return _unknown(name)
        length, limit = request.content_length.strip(), controls.LARGEST_BODY
        if length and not length.isdecimal():
            return problem(400, "Content-Length is not a number.")
        size = float(length) if length else None  # `int` refuses thousands of digits
        wanted = limit + 1 if size is None else int(min(size, limit))
        if (size or 0) > limit or len(body := (yield wanted)) > limit:
            return problem(413, f"The body is over {limit} bytes.")
        try:
            order = controls.parse(body)
        except ValueError as error:
            return problem(400, str(error))
        breaker = self._registry[name]
        controls.carry_out(order, breaker)
        coverage, snapshots = yield from self._snapshot()
        snapshot: Snapshot = next(each for each in snapshots if each.name == name)
        shared = self._registry._is_delivered(name)
        if shared:
            detail = "The store has it, and so every worker will in a moment."
        elif coverage.store == "memory":
            detail = "It holds in this process, which shares with no other."
        else:
            detail = "It did not reach the other workers: the store cannot be used. It holds here."
        if order.action == "open" and snapshot.settings.shadow:
            detail = f"Nothing is rejected: the breaker is in shadow mode. {detail}"
        answer = {"name": name, "action": order.action, "shared": shared, "detail": detail}
        answer |= document.covering(coverage) | document.describe(snapshot, trusted=True)
        return json_reply(200, answer)


def _preferred(accept: str) -> str:
    """The format that an Accept header ranks highest; of equals, the first."""
    best, form = 0.0, "json"
    for offer in accept.lower().replace(" ", "").split(","):
        media, *parameters = offer.split(";")
        options = dict(parameter.partition("=")[::2] for parameter in parameters)
        weight = options.get("q", "1")
        quality = float(weight) if weight.replace(".", "", 1).isdecimal() else 0.0
        offered = {
            "application/json": "json",
            "text/html": "html",
            "application/openmetrics-text": "prometheus",
            "text/plain": "prometheus" if "version" in options else None,
        }.get(media)
        if offered and quality > best:
            best, form = quality, offered
    return form


def _metrics(snapshot: RegistrySnapshot, accept: str) -> Reply:
    try:
        from .prometheus import expose
    except ModuleNotFoundError as error:
        return problem(501, str(error))
    content_type, body = expose(snapshot, accept)
    return reply(200, content_type, body, _VARY)


def _unauthorized() -> Reply:
    return problem(401, "Send the token as Authorization: Bearer <token>.", _CHALLENGE)


def _unknown(name: str) -> Reply:
    return problem(404, f"No breaker is registered as {name!r}.")


def status_route(options: AdapterOptions) -> StatusRoute | None:
    if options.status_path is None:
        return None
    return StatusRoute(
        options.registry, options.status_path, options.token, private=options.private
    )
