"""The kernels with bounds checks on, and compiled for a CPU without the CRC instruction."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from recordfeed_engine.batch.parsing import column_kernels
from tests.fuzz import references
from tests.fuzz.__main__ import fuzz

CHECKS = """
import numpy as np, pytest
from recordfeed_engine.core.native import crc
from recordfeed_engine.core.tensors.kernels import gather
from recordfeed_engine.files.reading.kernels import scan_frames
from tests.fuzz import references
from tests.fuzz.__main__ import fuzz
from tests.fuzz.coverage import unfuzzed_kernels

outcomes = fuzz(5000, seed=1)
assert len(outcomes["framing"]) == 3 and len(outcomes["examples"]) == 4, outcomes
assert fuzz(2000, targets=["images"])["images"].keys() >= {"decoded", "refused"}
"""
EVERY_KERNEL_IS_FUZZED = """
assert unfuzzed_kernels(), "the targets so far cannot have run them all"
assert len(fuzz(3000, targets=["conditions"])["conditions"]) == 3
for tally in fuzz(300, targets=["streams", "snapshots"]).values():
    assert len(tally) > 1 and tally["delivered"] > 100, tally
fuzz(200, targets=["writing"])
assert fuzz(1000, targets=["clips"])["clips"]["delivered"] > 100
assert not unfuzzed_kernels(), f"fuzz these, or list them in coverage.py: {unfuzzed_kernels()}"
"""
REFERENCES = """
references.check_crc()
references.check_gathering()
references.check_shuffle_buffer()
references.check_json_strings()
references.check_images()
"""
REACHING_OUTSIDE = """
data, one = np.zeros(32, np.uint8), np.ones(1, np.int64)
with pytest.raises(IndexError, match="outside its array"):
    scan_frames(data, -1, 100, True, np.empty(2, np.int64))
with pytest.raises(IndexError, match="outside its array"):
    gather(data, data, 31 * one, 2 * one, np.empty(2, np.uint8))
with pytest.raises(IndexError):
    scan_frames(data, 0, 100, True, np.empty(0, np.int64))
"""


def run(script, **variables):
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[3],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]


def test_every_kernel_is_fuzzed_and_none_reaches_outside_its_arrays():
    run(CHECKS + EVERY_KERNEL_IS_FUZZED + REFERENCES + REACHING_OUTSIDE, NUMBA_BOUNDSCHECK="1")


def test_a_generic_cpu_gives_the_same_results():
    run(CHECKS + REFERENCES + "assert crc._add_word is crc._crc32c_table", NUMBA_CPU_NAME="generic")


def test_this_cpu_gives_the_same_results():
    references.check_crc()
    references.check_gathering()
    assert all(tally.total() >= 5000 for tally in fuzz(5000).values())


def test_the_fuzzer_notices_a_wrong_value(monkeypatch):
    index_and_read_dense = column_kernels.index_and_read_dense

    def off_by_one(*arguments):
        bad, out = index_and_read_dense(*arguments), arguments[-3]
        out[-8::8] ^= np.uint8(1)
        return bad

    monkeypatch.setattr(column_kernels, "index_and_read_dense", off_by_one)
    with pytest.raises(AssertionError):
        fuzz(2000)
