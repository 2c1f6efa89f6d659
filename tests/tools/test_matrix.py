"""The marker `matrix` drops repetition, and no value."""

import os
import subprocess
import sys
from itertools import combinations, product

import pytest
from harness import ROOT
from matrix import covering_subset

AXES = {"point": range(7), "stage": range(3), "backend": ["shm", "gloo"]}
CASES = [dict(zip(AXES, values, strict=True)) for values in product(*AXES.values())]


@pytest.mark.parametrize(("pairs", "count"), [(False, 7), (True, 21)])
def test_few_cases_have_every_value_or_pair(pairs, count):
    def covered(cases):
        return {each for case in cases for each in combinations(case.items(), 2 if pairs else 1)}

    kept = [CASES[index] for index in covering_subset(CASES, pairs)]
    assert covered(kept) == covered(CASES) and len(kept) == count


def collect(*flags, everything=""):
    test = "tests/cluster/test_cuda.py::test_reference_case"
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", test, *flags]
    env = {**os.environ, "TROUPE_TEST_ALL": everything}
    shown = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    return [line for line in shown.splitlines() if line.startswith(test)]


def test_pytest_keeps_each_row_of_a_joint_axis_and_with_all_every_case():
    kept = collect()
    assert len(kept) == 4
    assert all(any(row in case for case in kept) for row in ("nccl-1-", "nccl-2-", "nccl-3-", "gloo-3-"))
    assert len(collect(everything="1")) == 64
