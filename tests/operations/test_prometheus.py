import os
import re
import threading
import time
from contextlib import closing

import httpx
import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.openmetrics.parser import text_string_to_metric_families as strictly

from harness.servers import ROOT, wait_for
from recloser import Registry
from recloser._breaker import gate_of
from recloser.metrics.prometheus import BreakerCollector
from tests.operations.scenes import TOKEN, fail, hang, samples, succeed
from tests.versions import is_before

PROMETHEUS_3 = (
    "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.5,"
    "application/openmetrics-text;version=0.0.1;q=0.4,"
    "text/plain;version=1.0.0;escaping=allow-utf-8;q=0.3,text/plain;version=0.0.4;q=0.2,*/*;q=0.1"
)


def scrape(site, **headers):
    answer = httpx.get(f"{site.url}/_breakers?format=prometheus", headers=headers)
    return samples(answer.raise_for_status().text)


def named(found, name):
    return {key[1:]: value for key, value in found.items() if key[0] == name}


def test_calls_and_state_are_given_for_every_breaker_used_or_not(registry, site):
    registry.register("idle")
    search = registry.register("search", failure_threshold=2, critical=True)
    succeed(search, 3)
    fail(search, 6)
    found = scrape(site)
    assert named(found, "recloser_calls_total") == {
        **{("idle", outcome): 0 for outcome in ("success", "failure", "ignored", "rejected")},
        ("search", "success"): 3,
        ("search", "failure"): 2,
        ("search", "ignored"): 0,
        ("search", "rejected"): 4,
    }
    states = named(found, "recloser_state")
    assert len(states) == 6
    assert {key for key in states if states[key]} == {("idle", "closed"), ("search", "open")}
    assert named(found, "recloser_sharing_info") == {("process", "memory"): 1}
    assert (found["recloser_workers",], found["recloser_store_healthy",]) == (1, 1)


def test_the_histogram_is_cumulative_and_exact(registry, site, clock):
    search = registry.register("search")
    for seconds in (0.5, 0.625, 0.0625, 128):
        with search:
            clock.advance(seconds)
    found = scrape(site)
    buckets = named(found, "recloser_call_duration_seconds_bucket")
    wanted = {"0.05": 0, "0.1": 1, "0.2": 1, "0.5": 2, "1.0": 3, "30.0": 3, "+Inf": 4}
    assert {le: buckets["search", le] for le in wanted} == wanted
    assert found["recloser_call_duration_seconds_count", "search"] == 4
    assert found["recloser_call_duration_seconds_sum", "search"] == 129.1875


def test_overrides_and_shadow_mode_can_be_told_from_an_outage(registry, site):
    registry.register("mail").force_open()
    fail(registry.register("trial", failure_threshold=1, shadow=True), 3)
    found = scrape(site)
    assert named(found, "recloser_forced") == {("mail",): 1, ("trial",): 0}
    assert named(found, "recloser_shadow") == {("mail",): 0, ("trial",): 1}
    assert named(found, "recloser_would_reject_total") == {("trial",): 2}


def test_a_family_shows_its_totals_and_no_key_even_with_the_token(registry, site):
    hooks = registry.family("hooks", failure_threshold=1)
    for number in range(50):
        (fail if number < 2 else succeed)(hooks[f"customer{number}"])
    found = scrape(site, Authorization=f"Bearer {TOKEN}")
    assert "customer" not in str(found)
    assert found["recloser_calls_total", "hooks", "success"] == 48
    assert found["recloser_family_keys", "hooks"] == 50
    assert found["recloser_family_tripped", "hooks"] == 2


def test_prometheus_gets_valid_openmetrics_whatever_a_breaker_is_called(registry, site):
    name = 'a "b" \\ é\n} 1'
    succeed(registry.register(name))
    answer = httpx.get(f"{site.url}/_breakers", headers={"Accept": PROMETHEUS_3})
    spoken = "0.0.1" if is_before("prometheus-client", "0.20") else "1.0.0"  # it accepts both
    kind = answer.headers["Content-Type"]
    assert kind.startswith(f"application/openmetrics-text; version={spoken}")
    assert samples(answer.text, strictly)["recloser_calls_total", name, "success"] == 1


def test_a_strange_version_in_accept_is_not_echoed(site):
    accept = "application/openmetrics-text;version=9.<b>"
    answer = httpx.get(f"{site.url}/_breakers", headers={"Accept": accept})
    assert answer.status_code == 200
    assert "<b>" not in answer.headers["Content-Type"]


def test_without_its_store_a_worker_counts_in_series_of_its_own(storeless, publish):
    succeed(storeless["search"], 2)
    found = scrape(publish(storeless))
    assert found["recloser_calls_total", "search", "success", str(os.getpid())] == 2
    assert ("recloser_calls_total", "search", "success") not in found
    assert found["recloser_store_healthy",] == 0
    assert found["recloser_sharing_info", "process", "redis"] == 1


@pytest.mark.parametrize("through", ["the route", "the collector"])
def test_a_worker_that_is_behind_the_store_counts_in_series_of_its_own(tmp_path, publish, through):
    starve, is_starved, resume = threading.Event(), threading.Event(), threading.Event()

    def clock():
        is_sharing = starve.is_set() and threading.current_thread().name == "recloser-sharing"
        if is_sharing and not gate_of(slow["search"]).lock.is_held():
            is_starved.set()
            resume.wait(30)
        return time.monotonic()

    store = f"sqlite:///{tmp_path}/store.db"
    with closing(Registry(store, clock=clock)) as slow, closing(Registry(store)) as other:
        succeed(other.register("search"))
        slow.register("search")
        wait_for(lambda: slow._snapshot().coverage.workers == 2)
        wait_for(lambda: slow["search"].status()["calls"]["success"] == 1)
        site, own = publish(slow), CollectorRegistry()
        own.register(BreakerCollector(slow))
        starve.set()
        try:
            assert is_starved.wait(30)
            succeed(other["search"])
            wait_for(lambda: other["search"].status()["calls"]["success"] == 2)
            is_route = through == "the route"
            found = scrape(site) if is_route else samples(generate_latest(own).decode())
        finally:
            resume.set()
    assert ("recloser_calls_total", "search", "success") not in found
    assert found["recloser_calls_total", "search", "success", str(os.getpid())] == 1


def test_the_collector_adds_the_routes_metrics_to_an_apps_own(registry, site):
    own = CollectorRegistry()
    Counter("orders", "Orders.", registry=own).inc()
    own.register(BreakerCollector(registry))
    fail(registry.register("later"), 7)
    found = samples(generate_latest(own).decode())
    assert found["orders_total",] == 1
    assert found["recloser_calls_total", "later", "rejected"] == 2
    assert found.items() > scrape(site).items()


def test_registering_the_collector_claims_its_names_and_leaves_the_store_alone(tmp_path):
    registry, own = Registry(f"sqlite:///{tmp_path}/store.db"), CollectorRegistry(True)
    own.register(BreakerCollector(registry))
    with pytest.raises(ValueError, match="recloser_calls_total"):
        own.register(BreakerCollector(registry))
    assert list(tmp_path.iterdir()) == []


def test_the_docs_name_every_metric_and_no_other(registry, site):
    registry.family("hooks", shadow=True)
    with hang(search := registry.register("search", max_concurrency=1)):
        fail(search)
        exposed = {re.sub("_(bucket|count|sum)$", "", name) for name, *_ in scrape(site)}
    exposed.add("recloser_hosts")  # which takes Redis, and has a test of its own
    page = (ROOT / "docs/operations.md").read_text()
    assert set(re.findall(r"(?<!:)\b(recloser_\w+?)(?:_bucket)?\b", page)) == exposed


def test_the_collector_refuses_prometheuss_registry_in_place_of_ours():
    with pytest.raises(TypeError, match=r"takes a recloser\.Registry"):
        BreakerCollector(CollectorRegistry())


def test_a_metric_with_no_series_is_left_out(registry, site):
    registry.register("search")
    (own := CollectorRegistry()).register(BreakerCollector(registry))
    served = httpx.get(f"{site.url}/_breakers?format=prometheus").text
    for text in (served, generate_latest(own).decode()):
        assert "recloser_state" in text
        assert not re.search("recloser_(family|would_reject)", text)
