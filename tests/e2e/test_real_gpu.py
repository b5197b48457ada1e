"""benchmarks/real_gpu.py, where there is a real GPU."""

import re
import subprocess
from pathlib import Path

import pytest
from harness import PYTHON, ROOT

HAS_GPU = Path("/dev/nvidiactl").exists()


def compare():
    return subprocess.run([PYTHON, ROOT / "benchmarks/real_gpu.py"], capture_output=True, text=True)


@pytest.mark.skipif(not HAS_GPU, reason="needs a real GPU")
def test_predictions_hold_on_this_card():
    table = compare().stdout
    allocated = re.findall(r"plan\w* \| (\d+) / (\d+)", table)
    assert len(allocated) == 4 and "DIFFER" not in table, table
    assert all(int(ours) == pytest.approx(int(real), rel=0.1) for ours, real in allocated), table


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_without_a_card_it_says_so():
    done = compare()
    assert done.returncode == 1 and "needs a real NVIDIA GPU" in done.stderr
