"""gevent may patch the process after the app has been imported, as under `gunicorn --preload`."""

import pytest

from tests.core.scenes import run_program


def test_a_registry_from_before_the_patching_blocks_no_other_greenlet(tmp_path):
    pytest.importorskip("gevent")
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
