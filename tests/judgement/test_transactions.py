"""The rest of a transaction is never refused, but it counts against those that have not begun."""

import threading
from contextlib import ExitStack, contextmanager

import pytest
import sqlalchemy

from recloser import BulkheadFullError
from recloser._breaker import Request
from recloser.clients import guard


class Database:
    def __init__(self, path, breaker):
        self._engine = guard(sqlalchemy.create_engine(f"sqlite:///{path}/db", pool_size=9), breaker)

    def transact(self, between=lambda: None, inside_second=lambda: None):
        """Serve a request that makes two statements of one operation."""
        request = Request()
        try:
            with self._engine.begin() as connection:
                connection.connection.create_function("work", 1, lambda n: n and inside_second())
                connection.exec_driver_sql("SELECT work(0)")
                between()
                connection.exec_driver_sql("SELECT work(1)")
        finally:
            request.end()

    @contextmanager
    def hanging_in_second_statement(self, requests):
        """They all begin before any of them hangs."""
        has_begun, hangs, may_end = (
            threading.Semaphore(0),
            threading.Semaphore(0),
            threading.Event(),
        )
        may_go_on = threading.Event()
        steps = (
            lambda: has_begun.release() or may_go_on.wait(30),
            lambda: hangs.release() or may_end.wait(30),
        )
        with ExitStack() as stack:
            for _ in range(requests):
                (thread := threading.Thread(target=self.transact, args=steps)).start()
                stack.callback(thread.join)
                assert has_begun.acquire(timeout=30)
            stack.callback(may_end.set)
            may_go_on.set()
            assert all(hangs.acquire(timeout=30) for _ in range(requests))
            yield

    def close(self):
        self._engine.dispose()


@pytest.fixture
def database(registry, tmp_path):
    with ExitStack() as stack:

        def make(**settings):
            made = Database(tmp_path, registry.register("db", **settings))
            stack.callback(made.close)
            return made

        yield make


@pytest.mark.parametrize("hung", [2, 3])
def test_later_statements_fill_max_concurrency_and_may_pass_it(database, registry, hung):
    db = database(max_concurrency=2)
    with db.hanging_in_second_statement(hung):
        assert registry["db"].status()["in_flight"] == hung
        with pytest.raises(BulkheadFullError):
            db.transact()
    db.transact()


def test_later_statements_that_get_no_answer_are_a_silence(database, clock):
    db = database()
    for _ in range(10):
        db.transact()
    with db.hanging_in_second_statement(6):
        clock.advance(6)
        with pytest.raises(BulkheadFullError):
            db.transact()
