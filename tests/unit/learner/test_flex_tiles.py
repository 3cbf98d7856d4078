"""FlexAttention's kernels fit the shared memory of an L4, a 4090 or a 5090. Triton compiles with no card."""

import json
import subprocess
import sys

import pytest
from support.paths import ROOT

pytestmark = pytest.mark.long
SHARED_MEMORY = 101_376  # bytes


def needs(capability, *shapes):
    """For each shape, the most that its forward or its backward kernel takes."""
    command = [sys.executable, ROOT / "tests/support/fake_gpu.py", str(capability), *shapes]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return [max(json.loads(line)) for line in lines if line.startswith("[")]


@pytest.mark.parametrize("capability", [89, 120])
def test_our_tiles_fit_where_the_default_ones_do_not(capability):
    *ours, default = needs(capability, "bfloat16:256", "float32:128", "bfloat16:128", "bfloat16:256:default")
    assert len(ours) == 3 and max(ours) <= SHARED_MEMORY < default
