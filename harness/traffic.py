"""Requests at fixed rates, sent on time however slowly the answers come."""

import asyncio
import itertools
import math
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Literal, NamedTuple

from .servers import HOST

Ending = Literal["answered", "gave up", "cut off"]


class Stream(NamedTuple):
    """`rate` visitors a second to one page. Each hangs up after `patience` seconds.

    A `{}` in the path stands for each of `pages` in turn.
    """

    port: int
    path: str
    rate: float
    patience: float = 3.0
    method: str = "GET"
    pages: tuple[str, ...] = ("",)


class Visit(NamedTuple):
    """One request. It is timed from when it was `due`, so a late start cannot hide a delay."""

    stream: Stream
    due: float
    seconds: float
    ending: Ending
    status: int | None = None
    body: bytes = b""


@contextmanager
def traffic(*streams: Stream) -> Iterator[list[Visit]]:
    """Send while the block runs, then wait for the last answers. The list grows as visits end."""
    visits: list[Visit] = []
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(asyncio.run, _send(streams, visits, stop))
        try:
            yield visits
        finally:
            stop.set()
        sending.result()


def between(visits: Iterable[Visit], start: float, end: float = math.inf) -> list[Visit]:
    """The visits that were due in this span of `time.monotonic`."""
    return [visit for visit in visits if start <= visit.due < end]


def has_gaps(visits: list[Visit]) -> bool:
    """Whether a visit is still waiting, though a later one to its page has ended."""
    for stream in {visit.stream for visit in visits}:
        dues = [visit.due for visit in visits if visit.stream == stream]
        if len(dues) <= round((max(dues) - min(dues)) * stream.rate):
            return True
    return False


def percentile(visits: Iterable[Visit], share: float) -> float:
    """Seconds, by nearest rank. A visit that got no answer is infinitely slow."""
    ranked = sorted(v.seconds if v.ending == "answered" else math.inf for v in visits)
    return ranked[math.ceil(share * len(ranked)) - 1]


async def _send(streams: tuple[Stream, ...], visits: list[Visit], stop: threading.Event) -> None:
    async def visit(stream: Stream, page: str, due: float) -> None:
        visits.append(await _visit(stream, stream.path.replace("{}", page), due))

    async def keep_time(stream: Stream, first: float) -> None:
        pages = itertools.cycle(stream.pages)
        for due in itertools.count(first, 1 / stream.rate):
            await asyncio.sleep(due - time.monotonic())
            if stop.is_set():
                return
            tasks.create_task(visit(stream, next(pages), due))

    start = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for place, stream in enumerate(streams):  # staggered, so that they do not arrive in clumps
            tasks.create_task(keep_time(stream, start + place / len(streams) / stream.rate))


async def _visit(stream: Stream, path: str, due: float) -> Visit:
    try:
        async with asyncio.timeout(due + stream.patience - time.monotonic()):
            status, body = await _ask(stream.port, stream.method, path)
    except TimeoutError:
        return Visit(stream, due, time.monotonic() - due, "gave up")
    except (OSError, EOFError):
        return Visit(stream, due, time.monotonic() - due, "cut off")
    return Visit(stream, due, time.monotonic() - due, "answered", status, body)


async def _ask(port: int, method: str, path: str) -> tuple[int, bytes]:
    """Bare HTTP/1.0: a client library would add a pool to queue in, and take the servers' CPU."""
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        writer.write(f"{method} {path} HTTP/1.0\r\nHost: {HOST}:{port}\r\n\r\n".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        _, sized, rest = head.partition(b"\r\ncontent-length:")
        body = await (reader.readexactly(int(rest.split()[0])) if sized else reader.read())
    return int(head.split()[1]), body
