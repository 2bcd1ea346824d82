import subprocess
import sys

import pytest


def run_without(module, code):
    program = f"import sys; sys.modules[{module!r}] = None\n{code}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize("module", ["click", "rich"])
def test_the_command_names_its_missing_extra_with_no_traceback(module):
    done = run_without(module, "from recloser.cli import main; main()")
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert line.endswith("recloser[cli]")


@pytest.mark.parametrize(
    ("module", "extra"), [("prometheus_client", "prometheus"), ("opentelemetry", "otel")]
)
def test_a_metrics_module_names_its_missing_extra(module, extra):
    assert f"recloser[{extra}]" in run_without(module, f"import recloser.metrics.{extra}").stderr


def test_opentelemetry_does_not_need_prometheus():
    assert run_without("prometheus_client", "import recloser.metrics.otel").returncode == 0
