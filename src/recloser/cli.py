"""The `recloser` command: a client of the status route."""

import json
import math
import re
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import nullcontext, suppress
from enum import IntEnum
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from ._core import checks
from ._extras import needs
from ._http.policy import STATUS_PATH
from ._http.status import Document
from ._registry import config


class Exit(IntEnum):
    OK = 0
    DEGRADED = 1
    USAGE = 2
    DOWN = 3
    UNREACHABLE = 4
    REFUSED = 5
    UNKNOWN_BREAKER = 6
    NOT_SHARED = 7


try:
    with needs("cli"):
        import click
        from rich.console import Console, Group, RenderableType
        from rich.live import Live
        from rich.table import Table
        from rich.text import Text
except ModuleNotFoundError as missing:
    print(f"Error: {missing}", file=sys.stderr)
    sys.exit(Exit.USAGE)

__all__ = ["main"]

LARGEST_ANSWER = 64 * 1024 * 1024
_EXIT_OF_STATUS = {"ok": Exit.OK, "degraded": Exit.DEGRADED, "down": Exit.DOWN}
_EXIT_OF_HTTP = {400: Exit.USAGE, 401: Exit.REFUSED, 404: Exit.UNKNOWN_BREAKER, 405: Exit.REFUSED}
_STYLES = {"closed": "green", "half_open": "yellow", "open": "bold red"}


class CommandError(click.ClickException):
    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(_printable(message))
        self.code = code

    @property
    def exit_code(self) -> int:  # type: ignore[override]
        return int(self.code)


def _printable(text: object) -> str:
    """A server's text, with whatever could drive a terminal spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


# Talking to the server


class Answer(NamedTuple):
    status: int
    document: Document  # empty unless the body is a JSON object
    location: str | None


class _AnyStatus(urllib.request.HTTPErrorProcessor):
    """Hands back every response as it is. So no redirect can take the token elsewhere."""

    def http_response(self, request: Any, response: Any) -> Any:
        return response

    https_response = http_response


class Remote:
    """An app's status route, found from a URL as someone typed it.

    Attributes:
        name: The breaker that the URL names, if it names one.
    """

    def __init__(self, url: str, timeout: float) -> None:
        origin, path = _split(url)
        prefix, found, rest = f"{path}/".partition(f"{STATUS_PATH}/")
        self.name = unquote(rest.removesuffix("/"))
        # Any other path is either the app's prefix or a `status_path` of its own.
        paths = [prefix + STATUS_PATH] if found else [path + STATUS_PATH, path]
        self._routes = [origin + quote(path, safe="/%:@+,=") for path in paths if path]
        self._timeout, self._token = timeout, config.variable("RECLOSER_TOKEN")
        if self._token and not self._token.isprintable():
            raise CommandError(Exit.USAGE, "RECLOSER_TOKEN has a control character in it.")

    def read(self, name: str = "") -> Document:
        """The status of every breaker, or of the one named."""
        document = self._find()
        if not name:
            return document
        if name not in document["breakers"]:
            hint = checks.nearest(name, document["breakers"])
            raise CommandError(Exit.UNKNOWN_BREAKER, f"There is no breaker {name!r}; {hint}")
        return self._expect("state", f"{self._routes[0]}/{quote(name, safe='')}?format=json")

    def order(self, name: str, order: Document) -> Document:
        if not self._token:
            raise CommandError(Exit.REFUSED, "Set RECLOSER_TOKEN to the server's token.")
        self.read(name)  # so that no order is ever posted to a route of the app's own
        return self._expect("shared", f"{self._routes[0]}/{quote(name, safe='')}", order)

    def _find(self) -> Document:
        answers = {}
        for route in self._routes:
            answer = answers[route] = self._ask(f"{route}?format=json")
            if isinstance(answer.document.get("breakers"), dict) and "store" in answer.document:
                self._routes = [route]
                return answer.document
        route, answer = min(answers.items(), key=lambda pair: pair[1].status != 401)
        if answer.status == 401:
            raise self._complaint(route, answer)
        raise _stranger(route, answer)

    def _expect(self, field: str, url: str, body: Document | None = None) -> Document:
        if field not in (answer := self._ask(url, body)).document:
            raise self._complaint(url, answer)
        return answer.document

    def _complaint(self, url: str, answer: Answer) -> CommandError:
        if answer.status == 401:
            why = "refused the token in" if self._token else "is private: set"
            return CommandError(Exit.REFUSED, f"{url} {why} RECLOSER_TOKEN.")
        if answer.status in _EXIT_OF_HTTP and "detail" in answer.document:
            return CommandError(_EXIT_OF_HTTP[answer.status], answer.document["detail"])
        return _stranger(url, answer)

    def _ask(self, url: str, body: Document | None = None) -> Answer:
        headers = {"Accept": "application/json", "User-Agent": "recloser"}
        if self._token:  # the server compares UTF-8, and a header is sent as latin-1
            headers["Authorization"] = f"Bearer {self._token}".encode().decode("latin-1")
        if body:
            headers["Content-Type"] = "application/json"
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
        try:
            with urllib.request.build_opener(_AnyStatus).open(request, None, self._timeout) as got:
                status, location = got.status, got.headers["Location"]
                content = got.read(LARGEST_ANSWER)
        except (OSError, HTTPException, ValueError) as error:
            why = str(getattr(error, "reason", error)).strip()
            doubt = " The order may have been carried out: check the status." if body else ""
            place = url.partition("?")[0]
            raise CommandError(Exit.UNREACHABLE, f"No answer from {place}: {why}.{doubt}") from None
        document = None
        with suppress(ValueError, RecursionError):
            document = json.loads(content)
        return Answer(status, document if isinstance(document, dict) else {}, location)


def _split(url: str) -> tuple[str, str]:
    """The origin, and the path without its last slash."""
    url = re.sub(r"^(?=:\d)", "localhost", url.strip())
    try:
        parts = urlsplit(url if re.match(r"\w+://", url) else f"//{url}")
        host, port = parts.hostname, parts.port
    except ValueError as error:
        raise CommandError(Exit.USAGE, f"That is not a URL: {error}.") from None
    if not host or parts.scheme not in ("", "http", "https") or "@" in parts.netloc:
        form = "localhost:8000 or https://shop.example.com, with no user or password"
        raise CommandError(Exit.USAGE, f"Give the app's URL, such as {form}.")
    # A public name with no port gets https, so that a guess never sends the token in the clear.
    is_public = re.search(r"\.(?!localhost$)[a-z][\w-]*\.?$", host) and port is None
    scheme = parts.scheme or ("https" if is_public or port in (443, 8443) else "http")
    return f"{scheme}://{parts.netloc}", parts.path.rstrip("/")


def _stranger(url: str, answer: Answer) -> CommandError:
    if answer.location and 300 <= answer.status < 400:
        target = answer.location
        with suppress(ValueError):
            target = urljoin(url, target).partition("?")[0]
        what = f"redirects to {target}. If that is the app, give that URL."
    else:
        what = f"answered {answer.status}, and not as Recloser's status route does."
    return CommandError(Exit.UNREACHABLE, f"{url} {what}")


# Showing the status


def _text(text: object, style: str = "") -> Text:
    return Text(_printable(text), style)


def _report(document: Document) -> RenderableType:
    store, workers = document["store"], document["workers"]
    heading = _text(document["status"], "bold green" if document["status"] == "ok" else "bold red")
    covers = f"scope {document['scope']}, {workers} worker{'s' * (workers != 1)}"
    lines = [Text.assemble(heading, "  ", _text(f"{covers}, {store['kind']} store", "dim"))]
    if not store["healthy"]:
        lines.append(Text("The store cannot be used: these figures are one worker's.", "yellow"))
    breakers = document["breakers"] if "breakers" in document else {document["name"]: document}
    if not breakers:
        return Group(*lines, Text("No breaker is registered."))
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("BREAKER", overflow="fold")
    table.add_column("STATE", no_wrap=True)
    for column in ("SUCCESS", "FAILURE", "REJECTED", "FAILING", "P99"):
        table.add_column(column, justify="right", no_wrap=True)
    notes = []
    for name, breaker in sorted(breakers.items(), key=lambda pair: (_rank(pair[1]), pair[0])):
        calls, rate, p99 = breaker["calls"], breaker["failure_rate"], breaker["latency"]["p99"]
        table.add_row(
            _text(name),
            _state(breaker),
            *(f"{calls[outcome]:,}" for outcome in ("success", "failure", "rejected")),
            "-" if rate is None else f"{rate:.1%}",
            "-" if p99 is None else _span(p99),
        )
        if note := "; ".join(_notes(breaker)):
            notes.append(Text.assemble(_text(name, "bold"), ": ", _text(note)))
    return Group(*lines, "", table, *([""] if notes else []), *notes)


def _state(breaker: Document) -> Text:
    state, family = breaker["state"], breaker.get("family")
    if state == "closed" and family and family["tripped"]:
        return _text(f"{family['tripped']:,} of {family['keys']:,} tripped", "yellow")
    return _text(state.replace("_", "-"), _STYLES.get(state, ""))


def _rank(breaker: Document) -> int:
    if breaker["state"] != "closed" or breaker.get("family", {}).get("tripped"):
        return 0
    return 1 if breaker["override"] else 2


def _notes(breaker: Document) -> list[str]:
    notes = []
    if breaker["override"]:
        left = breaker.get("override_ends_in")
        term = "until reset" if left is None else f"for another {_span(math.ceil(left))}"
        reason = f" ({breaker['reason']})" if breaker.get("reason") else ""
        notes.append(f"forced {breaker['override']} {term}{reason}")
    elif breaker["state"] != "closed":
        wait, error = breaker["retry_after"], breaker["last_error"]
        notes.append(breaker["cause"])
        notes.append(error and f"last error {error}")
        notes.append("probing" if wait is None else f"next probe in {_span(math.ceil(wait))}")
    if breaker.get("shadow"):
        notes.append(f"shadow mode, would have rejected {breaker['would_reject']:,}")
    if family := breaker.get("family"):
        notes.append(f"{family['tripped']:,} of {family['keys']:,} keys tripped")
    return [note for note in notes if note]


def _span(seconds: float) -> str:
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.3g} s"


def _watch(read: Callable[[], Document], interval: float, *, as_json: bool) -> None:
    """Show the status until interrupted. It outlasts a server that goes away for a while."""
    console = _console()
    live = Live(console=console, auto_refresh=False) if console.is_terminal else None
    with suppress(KeyboardInterrupt), live if live and not as_json else nullcontext():
        while True:
            try:
                document = read()
            except CommandError as error:
                if error.code is not Exit.UNREACHABLE:
                    raise
                document = {"status": "unreachable", "detail": error.message}
            if as_json:
                click.echo(json.dumps(document))
            else:
                lost = document["status"] == "unreachable"
                shown = Text(document["detail"], "bold red") if lost else _report(document)
                frame = Group(Text(time.strftime("%H:%M:%S"), "dim"), shown)
                if live:
                    live.update(frame, refresh=True)
                else:
                    console.print(frame, "")
            time.sleep(interval)


def _console() -> Console:
    # In a pipe a breaker stays on one line, however long its name.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 1000)


# The commands


def duration(text: str) -> float:
    return config.seconds("it", str(text))


_timeout = click.option(
    "--timeout", type=duration, default="5s", show_default=True, help="The wait for an answer."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print the server's answer as JSON.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="recloser")
def main() -> None:
    """See and control the circuit breakers of a running app.

    URL is the app's, such as localhost:8000, or its status route's. The token is taken from
    RECLOSER_TOKEN.

    \b
    Exit codes:
      0  done; for status, all is closed   4  no answer, or not Recloser's
      1  status is degraded                5  token missing or refused
      2  a mistake in the command          6  no such breaker
      3  status is down                    7  the order reached one worker only
    """


@main.command()
@click.argument("url")
@click.argument("name", required=False)
@_json
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option(
    "--interval", type=duration, default="1s", show_default=True, help="How often, with --watch."
)
@_timeout
def status(
    url: str, name: str | None, as_json: bool, watch: bool, interval: float, timeout: float
) -> None:
    """Show every breaker, trouble first, or the one named."""
    remote = Remote(url, timeout)
    name = name or remote.name
    if watch:
        _watch(lambda: remote.read(name), interval, as_json=as_json)
        return
    document = remote.read(name)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        _console().print(_report(document))
    sys.exit(_EXIT_OF_STATUS.get(document["status"], Exit.DEGRADED))


def _add_order(action: str, summary: str, *, lasts: bool) -> None:
    @click.argument("url")
    @click.argument("name")
    @click.option("--reason", "-r", help="Why, for the log and the other operators.")
    @_json
    @_timeout
    def command(url: str, name: str, as_json: bool, timeout: float, **fields: object) -> None:
        if not name:
            raise click.BadParameter("it is empty", param_hint="NAME")
        answer = Remote(url, timeout).order(name, {"action": action, **fields})
        state = _notes(answer)[0] if answer["override"] else answer["state"]
        click.echo(json.dumps(answer, indent=2) if as_json else _printable(f"{name} is {state}."))
        if not answer["shared"] and answer["store"]["kind"] != "memory":
            raise CommandError(Exit.NOT_SHARED, answer["detail"])
        if not as_json:
            click.echo(_printable(answer["detail"]))

    if lasts:
        described = "How long, such as 30s or 5m. Left out, until reset."
        click.option("--duration", "--for", "-d", type=duration, help=described)(command)
    main.command(action, help=summary)(command)


_add_order("open", "Force a breaker open: reject every call.", lasts=True)
_add_order("close", "Force a breaker closed: let calls through, however they end.", lasts=True)
_add_order("reset", "Lift an override, close, and forget past failures.", lasts=False)
