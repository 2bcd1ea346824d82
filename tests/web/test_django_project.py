"""A new user's first minutes: docs/django.md in a project from `startproject`, and the example."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.servers import ROOT, serve
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

URLS = """
from django.http import HttpResponse
from shop import views
urlpatterns += [
    path("results", views.results),
    path("members", lambda request: HttpResponse(str(views.count_members()))),
]
"""
MEMBER = "from django.contrib.auth.models import User as Member\n"
MORE_TESTS = """
    def test_the_database(self):
        self.assertEqual(self.client.get("/members").content, b"0")
        with held_open(registry["db"]):
            self.assertEqual(self.client.get("/members").content, b"many")
            self.client.cookies["sessionid"] = "x" * 32
            self.assertEqual(self.client.get("/admin/").json()["breaker"], "db")

    def test_the_route(self):
        with held_open(registry["search"]):
            self.assertEqual(self.client.get("/search/x").json(), {"items": []})
"""


def run(directory, *arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
def project(tmp_path):
    run(tmp_path, "-m", "django", "startproject", "shop", ".")
    install, views, options, database, tests = blocks(ROOT / "docs/django.md")
    for name, text in {
        "settings": install + options,
        "views": MEMBER + views + database,
        "urls": URLS,
        "tests": tests + MORE_TESTS,
    }.items():
        with (tmp_path / f"shop/{name}.py").open("a") as file:
            file.write(f"\n{text}")
    return tmp_path


def test_the_pages_project_passes_its_checks_and_its_tests(project):
    code, output = run(project, "manage.py", "test")
    assert (code, "Ran 3 tests" in output, "no issues" in output) == (0, True, True), output


def test_manage_py_check_reports_a_mistake(project):
    with (project / "shop/settings.py").open("a") as file:
        file.write('RECLOSER_DATABASES = {"default": "dbs"}')
    code, output = run(project, "manage.py", "check")
    assert (code, "Traceback" in output) == (1, False)
    assert "(recloser.E001) RECLOSER_DATABASES: RECLOSER_BREAKERS has no 'dbs'" in output


LOADS_USER = """
def loads_user(get_response):
    def middleware(request):
        request.user.is_authenticated
        return get_response(request)
    return middleware
"""


def add_own_middleware(project):
    """As an older project has it: in a tuple, before the lines of the quick start."""
    (project / "shop/middleware.py").write_text(LOADS_USER)
    own = 'MIDDLEWARE = (*MIDDLEWARE, "shop.middleware.loads_user")\n'
    own += "INSTALLED_APPS = tuple(INSTALLED_APPS)\n"
    install, settings = blocks(ROOT / "docs/django.md")[0], project / "shop/settings.py"
    settings.write_text(settings.read_text().replace(install, own + install))


@pytest.mark.parametrize("server", ["gunicorn-threads", "uvicorn"])
def test_the_operators_page_works_while_the_database_is_refused(project, server):
    add_own_middleware(project)
    assert run(project, "manage.py", "migrate", "--skip-checks")[0] == 0
    app = "shop.asgi:application" if server == "uvicorn" else "shop.wsgi:application"
    browser = {"Accept": "text/html", "Cookie": f"sessionid={'x' * 32}"}
    with (
        serve(server, app, cwd=project, env={"RECLOSER_TOKEN": "s3cret"}) as served,
        httpx.Client(base_url=served.url, headers=browser, timeout=30) as client,
    ):

        def order(action):
            token = {"Authorization": "Bearer s3cret"}
            return client.post("/_breakers/db", json={"action": action}, headers=token).json()

        assert order("open")["state"] == "open"
        refused = client.get("/results")
        assert (refused.status_code, "Temporarily unavailable" in refused.text) == (503, True)
        assert client.get("/_breakers").status_code == 200
        assert order("reset")["state"] == "closed"
        assert client.get("/results").status_code == 200


def test_manage_py_check_names_a_harmful_order(project):
    add_own_middleware(project)
    assert "no issues" in run(project, "manage.py", "check")[1]
    with (project / "shop/settings.py").open("a") as file:
        file.write("MIDDLEWARE.append(MIDDLEWARE.pop(0))")
    _, output = run(project, "manage.py", "check")
    assert "(recloser.W002)" in output
    assert "makes a query: shop.middleware.loads_user." in output


def test_the_app_guards_the_database_outside_requests(project):
    script = "registry['db'].force_open(); print(views.count_members())"
    imports = "from shop import views; from recloser.django import registry"
    _, output = run(project, "manage.py", "shell", "-c", f"{imports}; {script}")
    assert "many" in output.splitlines()


def test_three_slow_queries_open_the_example():
    with serve("gunicorn-threads", "examples.django_app:app") as server:

        def get(path):
            return httpx.get(server.url + path, timeout=30)

        assert get("/").text == "In stock"
        with ThreadPoolExecutor(3) as pool:
            assert [each.status_code for each in pool.map(get, ["/slow"] * 3)] == [504] * 3
        assert (get("/").status_code, get("/_breakers/warehouse").json()["state"]) == (503, "open")
