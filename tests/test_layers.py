"""What import-linter's contracts in pyproject.toml cannot say about the source's layout."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import recloser

PACKAGE = Path(recloser.__file__).parent
PURE = {"bisect", "collections", "dataclasses", "enum", "math", "operator", "random", "typing"}


@pytest.fixture(scope="module")
def imports():
    """For each module, what it imports itself."""
    graph = grimp.build_graph("recloser", include_external_packages=True, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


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


def test_no_module_imports_itself_by_way_of_others_or_of_its_package(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_a_rule_has_no_lock_clock_or_io(imports):
    used = {each for name in imports if "._rules." in name for each in imports[name]}
    ours = {each for each in used if each.startswith("recloser.")}
    assert used - ours <= PURE
    assert {each.split(".")[1] for each in ours} == {"_rules", "_errors", "_settings"}


def test_no_folder_holds_more_than_15_files():
    folders = {each.parent for each in PACKAGE.rglob("*.py")}
    assert [each.name for each in folders if len(list(each.glob("*.*"))) > 15] == []


def test_clients_adapters_and_sharing_assign_nothing_of_a_breakers():
    inside = {"_breaker", "_calling", "_registry", "testing.py"}
    outside = [x for x in PACKAGE.rglob("*.py") if x.relative_to(PACKAGE).parts[0] not in inside]
    of_a_breaker = re.compile(r"(^|\.)_?(gate|attempt|circuits|recorder|audience)\.")
    assigned = [
        f"{path.name}: {ast.unparse(node)}"
        for path in outside
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if of_a_breaker.search(ast.unparse(node))
    ]
    assert assigned == []
