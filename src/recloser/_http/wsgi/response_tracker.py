"""Keeping a response's head back until its body begins, so that a refusal can take its place."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

Headers = list[tuple[str, str]]


class ResponseTracker:
    """One request. The server's `start_response` is called once, as servers differ on repeats.

    Attributes:
        committed: Whether the server has been given the head.
    """

    committed = False
    _head: tuple[str, Headers] | None = None
    _write: Callable[[bytes], object]

    def __init__(self, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self._environ, self._start_response = environ, start_response

    def run(self, app: WSGIApplication) -> Iterable[bytes]:
        body = self._begin(app)
        self._commit(body)
        return body

    def _begin(self, app: WSGIApplication) -> Iterable[bytes]:
        """Call the app, and run it as far as its first chunk if it is a generator."""
        body = app(self._environ, self._capture)
        if self._head is not None and not isinstance(body, GeneratorType):
            return body
        try:
            chunks = iter(body)
            return _Resumed(itertools.chain(list(itertools.islice(chunks, 1)), chunks), body)
        except BaseException:
            close(body)
            raise

    def _capture(
        self, status: str, headers: Headers, exc_info: Any = None
    ) -> Callable[[bytes], object]:
        if self.committed:
            return self._start_response(status, headers, exc_info)
        self._head = status, headers
        return self._write_now

    def _write_now(self, data: bytes) -> None:
        self._commit(())
        self._write(data)

    def _commit(self, body: Iterable[bytes]) -> tuple[str, Headers]:
        try:
            if self._head is None:
                raise RuntimeError("the WSGI app did not call start_response")
            if not self.committed:
                self._write = self._start_response(*self._head)
                self.committed = True
        except BaseException:
            close(body)
            raise
        return self._head


class _Resumed:
    """A body whose first chunk has been taken and put back."""

    def __init__(self, chunks: Iterator[bytes], body: Iterable[bytes]) -> None:
        self._chunks, self._body = chunks, body

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    def close(self) -> None:
        close(self._body)


def close(body: object) -> None:
    if closer := getattr(body, "close", None):
        closer()
