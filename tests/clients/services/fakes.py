"""Loopback stand-ins for AWS and the LLM APIs, and a real gRPC server."""

import binascii
import json
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import grpc

from harness.servers import HOST
from tests.clients.server import PATIENCE, Dependency

PAUSE = 0.1  # between the parts of a slow stream
PARTS = 6


class Api(Dependency):
    """What it does is named by the request: an LLM's model, an S3 key or a queue."""

    def finish_request(self, request, address):
        with suppress(OSError):
            request.settimeout(PATIENCE)
            Handler(request, address, self)


@contextmanager
def serve_api():
    with Api() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append((self.command, self.path))
        path = self.path.partition("?")[0]
        if self.headers["X-Amz-Target"]:
            self.aws_json(json.loads(body))
        elif path.startswith("/bucket/"):
            self.s3(path.rpartition("/")[2])
        elif path.startswith("/model/"):
            self.bedrock(*path.split("/")[2:4])
        elif "/publishers/" in path:  # Vertex has the model in its path
            self.llm(path, {**json.loads(body), "model": path.rpartition("/")[2].split(":")[0]})
        else:
            self.llm(path, json.loads(body) if body else {"model": path.rpartition("/")[2]})

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer  # noqa: N815

    def head(self, status, kind, length=None):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        if status == 429:
            self.send_header("Retry-After", "20")
        self.send_header(
            *("Content-Length", length) if length else ("Transfer-Encoding", "chunked")
        )
        self.end_headers()

    def reply(self, status, document):
        body = json.dumps(document).encode()
        self.head(status, "application/json", len(body))
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, kind, act, part, errors=(), *, chunked=True):
        def send(data):
            for piece in (data[:30], data[30:]) if data[30:] else (data,):  # in mid-line
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if chunked else piece)

        self.head(200, kind, None if chunked else len(part) * PARTS)
        for number in range(PARTS):
            if number == 2 and act in (*errors, "cut", "stall"):
                self.close_connection = True
                if act == "stall":
                    self.server.over.wait(PATIENCE)
                return send(errors[act]) if act in errors else None
            send(part)
            time.sleep(PAUSE * (act == "slow"))
        send(b"")

    def s3(self, act):
        if act.isdecimal():
            return self.head(int(act), "text/plain", "0")
        self.stream("text/plain", act, b"x", chunked=False)

    def aws_json(self, asked):
        if asked.get("TableName") == "throttled":
            return self.reply(400, {"__type": "ProvisionedThroughputExceededException"})
        time.sleep(asked.get("WaitTimeSeconds", 0) / 2)
        self.reply(200, {})

    def bedrock(self, act, operation):
        if act.isdecimal():
            return self.reply(int(act), {"message": act})
        errors = {
            "error": aws_event("exception", "throttlingException"),
            "refusal": aws_event("exception", "validationException"),
        }
        part = aws_event("event", "contentBlockStop" if operation == "converse-stream" else "chunk")
        self.stream("application/vnd.amazon.eventstream", act, part, errors)

    def llm(self, path, asked):
        if (act := asked["model"]).isdecimal():
            return self.reply(int(act), {"error": {"message": act}})
        if not asked.get("stream"):
            time.sleep(3 * PAUSE * (act == "slow"))
            return self.reply(200, {"id": "1"})
        errors = {
            act: sse("error", {"type": "error", "error": {"type": kind, "message": "no"}})
            for act, kind in (("error", "overloaded_error"), ("refusal", "invalid_request_error"))
        }
        if path.endswith("/responses"):
            errors = {
                act: sse("response.failed", {"type": "response.failed", "response": {"error": why}})
                + sse("done", {})
                for act, why in (
                    ("error", {"code": "server_error"}),
                    ("refusal", {"code": "invalid_prompt"}),
                )
            }
        part = sse("content_block_stop", {"type": "content_block_stop", "text": "error"})
        self.stream("text/event-stream", act, part, errors)

    def log_message(self, *_):
        """Keep quiet."""


def sse(event, data):
    return f"event: {event}\ndata: {json.dumps(data)}\n\n".encode()


def aws_event(kind, name):
    headers = b"".join(
        struct.pack(f"!B{len(key)}sBH{len(value)}s", len(key), key, 7, len(value), value)
        for key, value in (
            (b":message-type", kind.encode()),
            (f":{kind}-type".encode(), name.encode()),
        )
    )
    payload = b'{"bytes": "eyJ0eXBlIjogInBpbmcifQ=="}'  # a "ping" event of Anthropic's
    prelude = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack("!I", binascii.crc32(prelude)) + headers + payload
    return message + struct.pack("!I", binascii.crc32(message))


@contextmanager
def serve_grpc():
    """Its methods act as their request says. Its `seen` has each such request."""

    def one(act, context):
        server.seen.append(act)
        if act.isupper():
            context.abort(grpc.StatusCode[act.decode()], "as asked")
        time.sleep(3 * PAUSE * (act == b"slow"))
        return act

    def many(act, context):
        context.add_callback((ended := threading.Event()).set)
        context.add_callback(server.hung_up.set)
        codes = {b"error": "INTERNAL", b"cut": "UNAVAILABLE", b"refusal": "INVALID_ARGUMENT"}
        for number in range(PARTS):
            if number == 2 and act in codes:
                context.abort(grpc.StatusCode[codes[act]], "as asked")
            if number == 2 and act in (b"stall", b"quiet"):
                ended.wait(PATIENCE if act == b"stall" else 5 * PAUSE)
            yield b"x"
            time.sleep(PAUSE * (act == b"slow"))

    methods = {
        "One": grpc.unary_unary_rpc_method_handler(one),
        "Many": grpc.unary_stream_rpc_method_handler(many),
        "Watch": grpc.unary_stream_rpc_method_handler(many),
        "Sum": grpc.stream_unary_rpc_method_handler(lambda acts, it: one(b"".join(acts), it)),
        "Chat": grpc.stream_stream_rpc_method_handler(lambda acts, it: (one(x, it) for x in acts)),
    }
    with ThreadPoolExecutor(8) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("test.Act", methods)])
        server.port = server.add_insecure_port(f"{HOST}:0")
        server.seen, server.hung_up = [], threading.Event()
        server.start()
        try:
            yield server
        finally:
            server.stop(0).wait()
