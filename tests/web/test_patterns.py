"""Which paths a route's pattern covers."""

import pytest

from recloser.wsgi import CircuitBreakerMiddleware
from tests.web.sites import Page, as_wsgi
from tests.web.wire import Call, call_wsgi

UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"


def answer(registry, routes, path):
    app = CircuitBreakerMiddleware(as_wsgi(Page()), registry, routes=routes)
    return call_wsgi(app, Call(path))


@pytest.mark.parametrize(
    ("patterns", "covered", "others"),
    [
        (["/"], ["/", ""], ["/a"]),
        (["/a.csv"], ["/a.csv"], ["/aXcsv", "/a.csv/", "/A.csv"]),
        (["/café/(x)+"], ["/caf%C3%A9/(x)+"], ["/cafe/x"]),
        (["/a/{x}", "/a/<x>", "/a/<string:x>"], ["/a/b", "/a/%0A"], ["/a/", "/a/b/", "/a/b/c"]),
        (["/{x:int}", "/<int:x>"], ["/12"], ["/1.5", "/-1", "/x"]),
        (["/{x:float}", "/<float:x>"], ["/1.5", "/2"], ["/1.", "/x"]),
        (["/{x:uuid}", "/<uuid:x>"], [f"/{UUID}", f"/{UUID.upper()}"], [f"/{UUID}0"]),
        (["/a/{x:path}", "/a/<path:x>"], ["/a/", "/a/b/c"], ["/a", "/ab"]),
        (["/{x}-{y:int}.pdf"], ["/a-1.pdf"], ["/a-b.pdf"]),
    ],
)
def test_a_pattern_covers_whole_paths(registry, search, patterns, covered, others):
    for pattern in patterns:
        found = [
            p for p in covered + others if answer(registry, {pattern: "search"}, p).status > 200
        ]
        assert found == covered


def test_the_first_pattern_that_covers_a_path_wins(registry, db, search):
    db.force_open()
    routes = {"/a/{n:int}": "db", "/a/{rest:path}": "search"}
    assert answer(registry, routes, "/a/1").json["breaker"] == "db"
    assert answer(registry, routes, "/a/x").json["breaker"] == "search"
