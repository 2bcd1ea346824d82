"""Each guard beside OpenTelemetry and Sentry, in both orders, and after the tool has gone."""

import json
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.instrumentors]


def test_each_guard_and_each_tool_work_beside_the_other(redis_server, pytestconfig):
    command = [sys.executable, "-m", "tests.clients.services.beside_tools", str(redis_server.port)]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=100)
    results = json.loads(output)
    problems = [
        f"{client}, {case}:\n{problem}"
        for case, clients in results.items()
        for client, problem in clients.items()
    ]
    assert len(results) == 4
    assert not problems, "\n".join(problems)
