"""A server's side of ASGI and WSGI, in process, that holds an app to its protocol."""

import io
import json
from dataclasses import dataclass, field
from urllib.parse import unquote, unquote_to_bytes
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import anyio
from webtest import lint


@dataclass
class Call:
    """A request. The client leaves once it has `leave_after` chunks of the answer."""

    target: str = "/"
    method: str = "GET"
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    chunked: bool = False
    prefix: str = ""
    leave_after: int | None = None
    was_read: bool = False

    @property
    def raw_headers(self):
        length = {"content-length": str(len(self.body))} if self.body and not self.chunked else {}
        return {name.lower(): value.encode() for name, value in (length | self.headers).items()}


@dataclass
class Result:
    """What the client got, and the exception that reached the server."""

    status: int | None = None
    headers: dict = field(default_factory=dict)
    chunks: list = field(default_factory=list)
    error: Exception | None = None

    @property
    def text(self):
        return b"".join(self.chunks).decode()

    @property
    def json(self):
        return json.loads(self.text)

    def start(self, status, headers):
        # Not an assertion, which the code under test could catch.
        if self.status is not None:
            raise SystemExit("a second response was started")
        self.status, self.headers = status, {name.lower(): value for name, value in headers}
        if len(self.headers) != len(headers):
            raise SystemExit(f"a header is repeated: {headers}")


def scope_of(call, kind="http"):
    path, _, query = call.target.partition("?")
    return {
        "type": kind,
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "http" if kind == "http" else "ws",
        "path": call.prefix + unquote(path),
        "root_path": call.prefix,
        "query_string": query.encode(),
        "headers": [(name.encode(), value) for name, value in call.raw_headers.items()],
    } | ({"method": call.method} if kind == "http" else {})


async def call_asgi(app, call, result=None, **scope):
    result, left = result or Result(), anyio.Event()
    pieces = [call.body[at : at + 1000] for at in range(0, len(call.body), 1000)] or [b""]

    async def receive():
        if not pieces:
            await left.wait()
            return {"type": "http.disconnect"}
        call.was_read = True
        return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

    async def send(message):
        await anyio.lowlevel.checkpoint()
        if left.is_set():
            raise BrokenPipeError
        if message["type"] == "http.response.start":
            headers = [(name.decode(), value.decode()) for name, value in message["headers"]]
            result.start(message["status"], headers)
        elif message["type"] == "http.response.body":
            result.chunks += filter(None, [message.get("body")])
            if len(result.chunks) == call.leave_after or not message.get("more_body"):
                left.set()

    try:
        await app(scope_of(call) | scope, receive, send)
    except Exception as error:
        result.error = error
    return result


def environ_of(call):
    path, _, query = call.target.partition("?")
    environ = {
        "REQUEST_METHOD": call.method,
        "SCRIPT_NAME": call.prefix,
        "PATH_INFO": unquote_to_bytes(path).decode("latin-1"),
        "QUERY_STRING": query,
        "wsgi.input": io.BytesIO(call.body),
    } | ({"wsgi.input_terminated": True} if call.chunked else {})
    for name, value in call.raw_headers.items():
        key = name.upper().replace("-", "_")
        environ[key if key.startswith("CONTENT_") else f"HTTP_{key}"] = value.decode("latin-1")
    setup_testing_defaults(environ)
    return environ


def call_wsgi(app, call, *, checked=True, **environ):
    result, environ = Result(), environ_of(call) | environ
    stream = environ["wsgi.input"]

    def start_response(status, headers, exc_info=None):
        if exc_info:
            raise exc_info[1]
        result.start(int(status[:3]), headers)
        return result.chunks.append

    try:
        body = (validator(lint.middleware(app)) if checked else app)(environ, start_response)
        try:
            for chunk in filter(None, body):
                result.chunks.append(chunk)
                if len(result.chunks) == call.leave_after:
                    break
        finally:
            if hasattr(body, "close"):
                body.close()
    except AssertionError:
        raise
    except Exception as error:
        result.error = error
    call.was_read = stream.tell() > 0
    return result
