"""No input makes a reader crash, hang or run out of memory. `fuzz.py` makes the inputs."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("reader", "count"),
    [("schemas", 2000), ("tools", 500), ("regexes", 300), ("replies", 60), ("jobs", 1000)],
)
def test_each_input_is_read_or_refused(reader, count):
    line = [sys.executable, "-m", "tests.fuzz", reader, "0", str(count)]
    result = subprocess.run(line, text=True, capture_output=True, cwd=Path(__file__).parents[1])
    last = result.stdout.splitlines()[-1:]
    assert result.returncode == 0, (last, result.stderr)
    assert int(last[0].split()[0]) > count / 20
