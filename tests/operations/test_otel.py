import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from harness.servers import wait_for
from recloser import Registry
from recloser.metrics.otel import instrument
from tests.operations.scenes import fail, succeed
from tests.versions import is_before

HAS_HISTOGRAM = not is_before("opentelemetry-api", "1.30")


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def provider(reader, caplog):
    yield (provider := MeterProvider([reader]))
    provider.shutdown()
    # The SDK only logs what is wrong with an instrument or its callback.
    assert [each for each in caplog.get_records("call") if "opentelemetry" in each.name] == []


def collect(reader):
    """Each value, or a histogram's point, by its metric's name and its attributes' values."""
    return {
        (metric.name, *point.attributes.values()): getattr(point, "value", point)
        for resource in reader.get_metrics_data().resource_metrics
        for scope in resource.scope_metrics
        for metric in scope.metrics
        for point in metric.data.data_points
    }


def test_calls_state_and_latency_are_reported(registry, provider, reader, clock):
    instrument(registry, meter_provider=provider)
    search = registry.register("search", failure_threshold=2)
    with search:
        clock.advance(0.25)
    fail(search, 5)
    found = collect(reader)
    assert found["recloser.calls", "search", "success"] == 1
    assert found["recloser.calls", "search", "failure"] == 2
    assert found["recloser.calls", "search", "rejected"] == 3
    assert found["recloser.state", "search", "open"] == 1
    assert found["recloser.state", "search", "closed"] == 0
    assert 0.2 < found["recloser.latency", "search", "p99"] <= 0.3
    assert found["recloser.workers", "process", "memory"] == 1
    assert found["recloser.store.healthy",] == 1
    assert "recloser.call.duration" not in {name for name, *_ in found}

    search.force_closed()
    succeed(search)
    found = collect(reader)
    assert found["recloser.calls", "search", "success"] == 2
    assert found["recloser.state", "search", "open"] == 0
    assert found["recloser.forced", "search"] == 1


def test_shadow_mode_and_families_are_reported_with_no_key(registry, provider, reader):
    instrument(registry, meter_provider=provider, histogram=HAS_HISTOGRAM)
    fail(registry.family("hooks", failure_threshold=1, shadow=True)["customer.example"], 3)
    found = collect(reader)
    assert found["recloser.family.tripped", "hooks"] == 1
    assert found["recloser.would_reject", "hooks"] == 2
    assert "customer" not in str(found)


def test_the_histogram_has_each_call_in_seconds_or_is_refused(registry, provider, reader, clock):
    search = registry.register("search")
    if not HAS_HISTOGRAM:
        with pytest.raises(TypeError, match="explicit_bucket_boundaries_advisory"):
            instrument(registry, meter_provider=provider, histogram=True)
        return
    instrument(registry, meter_provider=provider, histogram=True)
    for seconds in (0.25, 2):
        with search:
            clock.advance(seconds)
    fail(search)
    found = collect(reader)
    point = found["recloser.call.duration", "search", "success"]
    assert (point.count, point.sum, point.explicit_bounds[0]) == (2, 2.25, 0.005)
    assert found["recloser.call.duration", "search", "failure"].count == 1


def test_the_totals_take_in_the_other_workers(tmp_path, provider, reader):
    ours, theirs = (Registry(f"sqlite:///{tmp_path}/store.db") for _ in range(2))
    instrument(ours, meter_provider=provider)
    try:
        succeed(ours.register("search"), 2)
        succeed(theirs.register("search"), 3)
        assert wait_for(lambda: collect(reader)["recloser.calls", "search", "success"] == 5)
        assert wait_for(lambda: collect(reader).get(("recloser.workers", "host", "sqlite")) == 2)
    finally:
        ours.close()
        theirs.close()


def test_anything_but_a_registry_is_refused(provider):
    with pytest.raises(TypeError, match=r"takes a recloser\.Registry"):
        instrument(provider)
