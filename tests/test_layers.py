"""Imports point one way, down this list."""

import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import recloser

LAYERS = [
    {"__init__", "starlette", "flask", "django", "cli", "testing", "clients", "metrics"},
    {"asgi", "wsgi"},
    {"_status"},
    {"_http"},
    {"_registry"},
    {"_sharing"},
    {"_core"},
    {"_extras"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
PACKAGE = Path(recloser.__file__).parent
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
PURE = {"bisect", "collections", "dataclasses", "enum", "math", "operator", "random", "typing"}


def imported_by(module):
    package = ".".join(("recloser", *module.parent.parts))
    for node in ast.walk(ast.parse((PACKAGE / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_a_module_imports_nothing_from_above(module):
    own = DEPTH[module.parts[0].removesuffix(".py")]
    ours = [name.split(".")[1] for name in imported_by(module) if name.startswith("recloser.")]
    assert [part for part in ours if DEPTH.get(part, 0) < own] == []


def test_importing_recloser_loads_only_the_standard_library_and_not_ssl():
    # gevent has to patch ssl before anything imports it, and `--preload` imports the app first.
    program = """
import sys
before = set(sys.modules)
import recloser, recloser.asgi, recloser.wsgi, recloser.testing
recloser.Registry().register("a").call(int)
new = {name.partition(".")[0] for name in set(sys.modules) - before}
print(sorted(new - (sys.stdlib_module_names - {"ssl"})))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "['recloser']", done.stderr


def test_no_modules_import_each_other_in_a_circle():
    modules = {".".join(("recloser", *each.with_suffix("").parts)): each for each in MODULES}
    graph = {
        name: {
            target if target in modules else target.rpartition(".")[0]
            for target in imported_by(module)
        }
        for name, module in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(modules)


def test_only_the_inside_reaches_into_a_breaker_or_a_registrys_sharing():
    outside = [each for each in MODULES if each.parts[0] not in ("_core", "_registry")]
    reach = re.compile(r"(?<!self)\._(gate|membership)\b")
    assert [each for each in outside if reach.search((PACKAGE / each).read_text())] == []


@pytest.mark.parametrize("module", [each for each in MODULES if "rules" in each.parts], ids=str)
def test_a_rule_has_no_lock_clock_or_io(module):
    outside = {name.partition(".")[0] for name in imported_by(module)} - {"recloser"}
    assert outside <= PURE
