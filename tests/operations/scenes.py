"""What the tests of the dashboard, the command and the metrics all set up or look at."""

from contextlib import suppress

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
