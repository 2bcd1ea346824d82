"""A program that sets `retry`, and has no `call_timeout` and no guarded database."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def seen(run_program, database):
    return run_program("only_retry", database.relay.port, database.options)


def test_few_methods_are_replaced(seen):
    libraries = [name.partition(".")[0] for name in seen["replaced"]]
    assert (libraries.count("sqlalchemy"), libraries.count("django")) == (10, 10)


def test_an_attempt_is_repeated_unless_its_transaction_is_larger_than_the_call(seen):
    assert seen["repeated"] == dict.fromkeys(seen["repeated"], 3)
    assert seen["not repeated"] == dict.fromkeys(seen["not repeated"], 1)
