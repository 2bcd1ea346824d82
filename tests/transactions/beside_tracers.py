"""Run by test_beside_tools.py with an order and PostgreSQL's port. Prints what each tool saw."""

import json
import sys

import django
import sentry_sdk
import sqlalchemy
from opentelemetry.instrumentation.django import DjangoInstrumentor
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.instrumentation.sqlalchemy import SQLAlchemyInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.integrations.django import DjangoIntegration
from sentry_sdk.integrations.sqlalchemy import SqlalchemyIntegration

from recloser.clients import guard
from tests.transactions.one_view_site import breaker, configure, run, visit

order, port = sys.argv[1:]
database = {"NAME": "postgres", "USER": "postgres", "PORT": port}
configure({"ENGINE": "django.db.backends.postgresql", **database})
engine = sqlalchemy.create_engine(f"postgresql+psycopg://postgres@127.0.0.1:{port}/postgres")
spans, events = InMemorySpanExporter(), []


class KeptInMemory(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        events.extend(filter(None, [envelope.get_event()]))


def start_tracers():
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    DjangoInstrumentor().instrument(tracer_provider=provider)
    PsycopgInstrumentor().instrument(tracer_provider=provider)
    # Before its release 0.67 it turns SQLAlchemy 2.1 down, though it works with it.
    SQLAlchemyInstrumentor().instrument(
        tracer_provider=provider, engine=engine, skip_dep_check=True
    )
    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        transport=KeptInMemory,
        default_integrations=False,
        integrations=[DjangoIntegration(), SqlalchemyIntegration()],
    )


def start_guards():
    guard(engine, breaker())
    django.setup()
    django.db.connection.vendor  # noqa: B018  (a connection is guarded as it is made)


def run_on_engine(query):
    with engine.connect() as connection:
        return connection.exec_driver_sql(query).first()


def try_out(run, query):
    """The statuses of a healthy query, a slow one and a refused one, and who saw the first."""
    healthy = visit(lambda: [run(query), sentry_sdk.capture_message(query)])
    late = visit(lambda: run("SELECT pg_sleep(20)"), 0.2)
    breaker().force_open()
    refused = visit(lambda: run(query))
    breaker().reset()
    [event] = (each for each in events if each.get("message") == query)
    traced = (each for each in spans.get_finished_spans() if query in each.attributes.values())
    return {
        "statuses": [each.status_code for each in (healthy, late, refused)],
        "sentry": [each["message"] for each in event["breadcrumbs"]["values"]].count(query),
        "otel": sorted(each.instrumentation_scope.name.rpartition(".")[2] for each in traced),
    }


for start in (start_tracers, start_guards)[:: 1 if order == "tracers first" else -1]:
    start()
seen = {"django": try_out(run, "SELECT 6"), "engine": try_out(run_on_engine, "SELECT 7")}
requests = sum(each.kind.name == "SERVER" for each in spans.get_finished_spans())
print(json.dumps({**seen, "requests": requests}))
