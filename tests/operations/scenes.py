"""What the tests of the dashboard, the command and the metrics all set up or look at."""

from contextlib import ExitStack, suppress
from contextvars import Context

import httpx
from prometheus_client.parser import text_string_to_metric_families

TOKEN = "s3cret"


def succeed(breaker, calls=1):
    for _ in range(calls):
        breaker.call(int)


def fail(breaker, calls=1, text="it broke"):
    """Makes calls that fail, or that are rejected once the breaker has opened."""
    for _ in range(calls):
        with suppress(Exception), breaker:
            raise OSError(text)


def samples(text, parse=text_string_to_metric_families):
    """Each value in an exposition, by its name and then its labels' values in order of name."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in parse(text)
        for sample in family.samples
    }


def hang(breaker, calls=1):
    """Begins calls that go on until what it returns is closed."""
    with ExitStack() as stack:
        for _ in range(calls):
            context, call = Context(), _running(breaker)  # apart, or they would be nested
            context.run(next, call)
            stack.callback(context.run, call.close)
        return stack.pop_all()


def _running(breaker):
    with breaker:
        yield


def brown_out(breaker, rounds=5):
    """Two calls in three fail."""
    for _ in range(rounds):
        succeed(breaker)
        fail(breaker, 2)


def relapse(breaker, clock):
    """Leaves a self-tuned breaker on its ramp."""
    for _ in range(2):
        while breaker.state == "closed":
            fail(breaker)
        clock.advance(breaker.status()["retry_after"] + 0.01)
        while breaker.state != "closed":
            succeed(breaker)


def call_unguarded(url, *statuses):
    for status in statuses:
        transport = httpx.MockTransport(lambda _request, status=status: httpx.Response(status))
        with httpx.Client(transport=transport) as client:
            client.get(url)
