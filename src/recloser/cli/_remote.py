"""Talking to an app's status route."""

import base64
import json
import re
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from .._breaker.reporting.status import Document
from .._http.options import STATUS_PATH
from .._registry import config
from .._settings import checks
from .._status.route import TOKEN_HEADER
from ._errors import CommandError, Exit

LARGEST_ANSWER = 64 * 1024 * 1024
_REFUSALS = (401, 403)
_EXIT_OF_HTTP = {400: Exit.USAGE, 404: Exit.UNKNOWN_BREAKER, 405: Exit.REFUSED}


class Answer(NamedTuple):
    status: int
    document: Document  # This is empty unless the body is a JSON object.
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

    def __init__(
        self, url: str, timeout: float, login: str | None = None, *, detail: bool = False
    ) -> None:
        """`login` is the `user:password` of a proxy that asks for Basic auth."""
        self._login, self._query = login, "format=json&detail" if detail else "format=json"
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
        # Ask for the one breaker first, which saves the app from reading the others.
        for route in self._routes if name else ():
            document = self._ask(f"{route}/{quote(name, safe='')}?{self._query}").document
            if document.get("name") == name and "store" in document:
                self._routes = [route]
                return document
        document = self._find()
        if not name:
            return document
        if name not in document["breakers"]:
            hint = checks.nearest(name, document["breakers"])
            raise CommandError(Exit.UNKNOWN_BREAKER, f"There is no breaker {name!r}; {hint}")
        return self._expect("state", f"{self._routes[0]}/{quote(name, safe='')}?{self._query}")

    def order(self, name: str, order: Document) -> Document:
        if not self._token:
            raise CommandError(Exit.REFUSED, "Set RECLOSER_TOKEN to the server's token.")
        # Find the status route first, so that an order is never posted to one of the app's own
        # routes.
        self.read(name)
        return self._expect("shared", f"{self._routes[0]}/{quote(name, safe='')}", order)

    def _find(self) -> Document:
        answers = {}
        for route in self._routes:
            answer = answers[route] = self._ask(f"{route}?{self._query}")
            if isinstance(answer.document.get("breakers"), dict) and "store" in answer.document:
                self._routes = [route]
                return answer.document
        route, answer = min(answers.items(), key=lambda pair: pair[1].status not in _REFUSALS)
        if answer.status in _REFUSALS:
            raise self._error_for(route, answer)
        raise _unexpected_answer(route, answer)

    def _expect(self, field: str, url: str, body: Document | None = None) -> Document:
        if field not in (answer := self._ask(url, body)).document:
            raise self._error_for(url, answer)
        return answer.document

    def _error_for(self, url: str, answer: Answer) -> CommandError:
        if answer.status in _REFUSALS and "detail" not in answer.document:
            fix = "Check" if self._login else "If it wants a login, give"
            said = f"Something in front of {url} answered {answer.status}. {fix} --user."
            return CommandError(Exit.REFUSED, said)
        if answer.status in _REFUSALS:
            why = "refused the token in" if self._token else "is private: set"
            return CommandError(Exit.REFUSED, f"{url} {why} RECLOSER_TOKEN.")
        if answer.status in _EXIT_OF_HTTP and "detail" in answer.document:
            return CommandError(_EXIT_OF_HTTP[answer.status], answer.document["detail"])
        return _unexpected_answer(url, answer)

    def _ask(self, url: str, body: Document | None = None) -> Answer:
        headers = {"Accept": "application/json", "User-Agent": "recloser"}
        # The server compares UTF-8, and a header is sent as latin-1.
        token = (self._token or "").encode().decode("latin-1")
        if self._login:
            headers["Authorization"] = f"Basic {base64.b64encode(self._login.encode()).decode()}"
            headers |= {TOKEN_HEADER: token} if token else {}
        elif token:
            headers["Authorization"] = f"Bearer {token}"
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
        form = "localhost:8000 or https://shop.example.com, with no user or password (see --user)"
        raise CommandError(Exit.USAGE, f"Give the app's URL, such as {form}.")
    # A public name with no port gets https, so that a guess never sends the token in the clear.
    is_public = re.search(r"\.(?!localhost$)[a-z][\w-]*\.?$", host) and port is None
    scheme = parts.scheme or ("https" if is_public or port in (443, 8443) else "http")
    return f"{scheme}://{parts.netloc}", parts.path.rstrip("/")


def _unexpected_answer(url: str, answer: Answer) -> CommandError:
    if answer.location and 300 <= answer.status < 400:
        target = answer.location
        with suppress(ValueError):
            target = urljoin(url, target).partition("?")[0]
        what = f"redirects to {target}. If that is the app, give that URL."
    else:
        what = f"answered {answer.status}, and not as Recloser's status route does."
    return CommandError(Exit.UNREACHABLE, f"{url} {what}")
