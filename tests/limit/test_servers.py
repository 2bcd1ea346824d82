"""A dependency that hangs, on real servers, with no settings."""

import time

import httpx
import pytest

from harness.servers import serve, wait_for
from harness.traffic import Stream, between, traffic

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "workers", "app", "path"),
    [
        ("gunicorn", 4, "flask", "/def"),
        ("gunicorn-threads", 1, "flask", "/def"),
        ("uwsgi", 1, "flask", "/def"),
        ("uvicorn", 1, "starlette", "/def"),
        ("uvicorn", 1, "starlette", "/route"),
        ("uvicorn", 1, "starlette", "/async"),
    ],
)
def test_a_hang_leaves_the_home_page_up_and_ends_by_itself(tmp_path, kind, workers, app, path):
    hang = tmp_path / "hang"
    with serve(kind, f"tests.limit.apps:{app}", workers=workers, env={"HANG": str(hang)}) as site:
        httpx.get(site.url, timeout=30)
        with traffic(Stream(site.port, "/", 10), Stream(site.port, path, 30)) as visits:
            time.sleep(2.5)
            hang.touch()
            broken = time.monotonic()
            time.sleep(6 if path == "/async" else 4.5)
            hang.unlink()
            mended = time.monotonic()
            wait_for(lambda: len(between(visits, mended + 0.5)) > 20)
        log = site.log
    assert {visit.status for visit in between(visits, 0, broken - 0.5)} == {200}
    assert {visit.status for visit in visits if visit.stream.path == "/"} == {200}
    late = [v for v in between(visits, mended - 1, mended - 0.2) if v.stream.path == path]
    assert sum(visit.status == 503 for visit in late) >= 0.9 * len(late)
    assert {visit.status for visit in between(visits, mended + 0.5)} == {200}
    assert "Traceback" not in log
