import pytest

from tests.errors.api import serve_api


@pytest.fixture(scope="module")
def api():
    with serve_api() as server:
        yield server
