"""A release that lacks a private name that we rely on is a clear error, and loses no deadline."""

import threading

import asyncpg
import pymysql
import pytest
from sqlalchemy import Connection, Pool, create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from recloser import CallTimeoutError, Retry
from recloser._databases import attempts, lending
from recloser.clients import guard
from recloser.testing import skip_retry_waits


@pytest.mark.parametrize(
    ("url", "kind", "name"),
    [
        ("sqlite://", Connection, "_trans_context_manager"),
        ("sqlite://", Session, "_trans_context_manager"),
        ("sqlite://", Connection, "_rollback_impl"),
        ("mysql+pymysql://127.0.0.1", pymysql.Connection, "_sock"),
        ("postgresql+asyncpg://127.0.0.1", asyncpg.Connection, "_transport"),
    ],
)
def test_guard_names_what_is_missing(registry, monkeypatch, url, kind, name):
    engine = (create_async_engine if "async" in url else create_engine)(url)
    monkeypatch.delattr(kind, name)
    with pytest.raises(RuntimeError, match=rf"{kind.__name__}\.{name}, .* it works with"):
        guard(engine, registry.register("db"))


def test_guard_checks_what_only_instances_have_too(registry, monkeypatch):
    engine = create_engine("sqlite://")
    monkeypatch.delattr(Pool, "_creator")  # whose setter is what gives a pool `_invoke_creator`
    with pytest.raises(RuntimeError, match=r"Pool\._invoke_creator"):
        guard(engine, registry.register("db"))


def test_a_timed_call_logs_what_is_missing_and_keeps_its_deadline(timed, monkeypatch, caplog):
    monkeypatch.delattr(Session, "_trans_context_manager")
    monkeypatch.setattr(lending, "_follow", lending._follow.__wrapped__)
    never = threading.Event()
    with pytest.raises(CallTimeoutError):
        timed.call(never.wait, 30)
    never.set()
    assert "Session._trans_context_manager, which this release does not have" in caplog.text


def test_a_retried_call_logs_what_is_missing_and_is_repeated(registry, monkeypatch, caplog):
    monkeypatch.delattr(Session, "_autobegin_t")
    monkeypatch.setattr(attempts, "_install_once", attempts._install_once.__wrapped__)
    monkeypatch.setattr(attempts, "_hook_django", lambda: None)
    breaker, errors = registry.register("dep", retry=Retry(2)), [ConnectionError()]

    def work():
        if errors:
            raise errors.pop()
        return "done"

    with skip_retry_waits(breaker):
        assert breaker.call(work) == "done"
    assert "Session._autobegin_t, which this release does not have" in caplog.text
