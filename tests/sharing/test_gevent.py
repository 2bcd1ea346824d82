"""gevent may patch the process after the app has been imported, as under `gunicorn --preload`."""

import pytest

from tests.core.scenes import run_program

pytest.importorskip("gevent")


def test_a_registry_from_before_the_patching_blocks_no_other_greenlet(tmp_path):
    output = run_program(f"""
        from recloser import Registry
        from recloser._sharing import sync_loop

        sync_loop.POLL = sync_loop.ROUND = 3600  # so that a wait that blocks all is a hang
        breaker = Registry(store="sqlite://{tmp_path}/breakers.db").register("dependency")

        import gevent.monkey
        gevent.monkey.patch_all()

        breaker.call(gevent.sleep, 0.2)
        print(breaker.status()["calls"]["success"])
    """)
    assert output == "1"


def test_nor_do_two_of_opentelemetrys_collections_at_once(tmp_path):
    output = run_program(f"""
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from recloser import Registry
        from recloser.metrics.otel import instrument

        registry = Registry(store="sqlite://{tmp_path}/breakers.db")
        readers = [InMemoryMetricReader(), InMemoryMetricReader()]
        instrument(registry, meter_provider=MeterProvider(metric_readers=readers))

        import gevent.monkey
        gevent.monkey.patch_all()

        registry.register("dependency").call(gevent.sleep, 0.2)
        for collection in [gevent.spawn(reader.get_metrics_data) for reader in readers]:
            print("recloser.calls" in collection.get().to_json())
    """)
    assert output.split() == ["True", "True"]
