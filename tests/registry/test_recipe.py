import subprocess
import sys

import pytest

from harness.servers import ROOT
from tests.test_docs import blocks


@pytest.mark.slow
def test_the_testing_recipe_works_with_each_block_in_its_own_file(tmp_path):
    names = ["example.py", "conftest.py", "test_app.py", "test_time.py"]
    for name, block in zip(names, blocks(ROOT / "docs/testing.md"), strict=True):
        (tmp_path / name).write_text(block)
    words = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
