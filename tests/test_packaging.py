"""The package as users get it: built, installed elsewhere, and with nothing beside it."""

import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from harness.servers import ROOT, free_port

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

NEEDS_EXTRA = {
    "starlette": "import recloser.starlette",
    "flask": "import recloser.flask",
    "django": "import recloser.django",
    "redis": "import recloser; recloser.Registry('redis://127.0.0.1:{port}')",
    "prometheus": "import recloser.metrics.prometheus",
    "otel": "import recloser.metrics.otel",
    "cli": "from recloser.cli import main; main()",
}
# `guard` is handed a client, so these cannot be missing where they are needed.
ONLY_A_FLOOR = {"sqlalchemy", "aiohttp", "boto3", "grpc", "openai", "anthropic"}

APP = """
import json, sys
from importlib.metadata import distributions
from wsgiref.util import setup_testing_defaults

import recloser, recloser.asgi, recloser.clients, recloser.testing, recloser.wsgi

registry = recloser.Registry()
stock = registry.register("stock", failure_threshold=1, open_timeout=600, call_timeout=60)

@stock
def shop(environ, start_response):
    raise ConnectionError

def get(path, accept="*/*"):
    environ, started = {"PATH_INFO": path, "HTTP_ACCEPT": accept}, []
    setup_testing_defaults(environ)
    app = recloser.wsgi.CircuitBreakerMiddleware(shop, registry)
    body = b"".join(app(environ, lambda status, *rest: started.append(status)))
    return started[0], body.decode()

try:
    get("/")
except ConnectionError:
    pass

assert recloser.__file__.startswith(sys.prefix), recloser.__file__
assert [each.name for each in distributions()] == ["recloser"]
assert get("/")[0] == "503 Service Unavailable"
assert "<script" in get("/_breakers", "text/html")[1]
print(json.loads(get("/_breakers")[1])["breakers"]["stock"]["state"])
"""

# FastAPI pins its Starlette, and OpenTelemetry's SDK its API.
OLDER_APP = (
    "fastapi==0.115.14",
    "anyio==4.9.0",
    "opentelemetry-sdk==1.27.0",
    "redis==5.0.8",
    "click==8.1.7",
    "rich==13.7.1",
)

FASTAPI_APP = """
from fastapi import FastAPI

from recloser import Registry
from recloser.starlette import CircuitBreakerMiddleware

app = FastAPI()
app.add_middleware(CircuitBreakerMiddleware, registry=Registry())
app.build_middleware_stack()
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(*requirements, directory):
    """The Python of a new environment that holds only these, not even pip."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=directory)
    python = directory / "venv" / "bin" / "python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-compile", *requirements, cwd=directory)
    return python


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, so that what is tested is not the last commit."""
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built by way of the sdist, as a release is."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, source, cwd=dist)
    [built] = dist.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    return install(wheel, directory=tmp_path_factory.mktemp("user"))


def test_the_wheel_holds_the_whole_package_and_no_other(wheel, source):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (source / "src").rglob("*") if path.is_file())
    assert shipped == {path.relative_to(source / "src").as_posix() for path in files}
    assert "recloser/py.typed" in shipped
    assert any("/dashboard/" in name and name.endswith(".html") for name in shipped)


def test_it_works_from_the_wheel_with_no_framework(python, tmp_path):
    assert run(python, "-I", "-W", "error", "-c", APP, cwd=tmp_path) == "open\n"


def test_it_works_from_a_git_url(source, program, tmp_path):
    git = program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com"
    repository = shutil.copytree(source, tmp_path / "repository")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Release"]):
        run(*git, *step, cwd=repository)
    python = install(f"git+{repository.as_uri()}", directory=tmp_path)
    assert run(python, "-I", "-W", "error", "-c", APP, cwd=tmp_path) == "open\n"


def test_the_extras_change_nothing_in_an_older_app(wheel, tmp_path):
    python = install(*OLDER_APP, directory=tmp_path)
    pip = sys.executable, "-m", "pip", "--python", python
    before = set(run(*pip, "freeze", cwd=tmp_path).splitlines())
    run(*pip, "install", "--no-compile", f"{wheel}[starlette,redis,otel,cli]", cwd=tmp_path)
    assert before < set(run(*pip, "freeze", cwd=tmp_path).splitlines())
    run(python, "-I", "-c", FASTAPI_APP, cwd=tmp_path)


@pytest.mark.parametrize("extra", sorted(PROJECT["optional-dependencies"].keys() - ONLY_A_FLOOR))
def test_a_missing_extra_is_named(extra, python, tmp_path):
    code = NEEDS_EXTRA[extra].format(port=free_port())
    done = subprocess.run([python, "-I", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert f"recloser[{extra}]" in done.stderr.splitlines()[-1]


def test_the_command_is_installed_and_names_its_extra(python, tmp_path):
    command = python.with_name("recloser"), "--help"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert "recloser[cli]" in done.stderr.splitlines()[-1]
