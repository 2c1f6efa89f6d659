"""PyTorch's results, however the job is spread."""

import check
import pytest
from harness import BACKENDS, CASES, GPT_CASE, TROUPE


@pytest.mark.matrix(pairs=True)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
@pytest.mark.parametrize("case", [*CASES, GPT_CASE], ids=lambda case: case.name)
def test_case(case, workers, stage, backend):
    settings = [f"workers={workers}", f"trainer.zero_stage={stage}", f"backend={backend}"]
    assert check.run_case(str(TROUPE), case, settings) <= check.UPDATE_TOLERANCE


@pytest.mark.parametrize("case", [*CASES, GPT_CASE], ids=lambda case: case.name)
def test_case_with_portable_kernels_and_threads(case, monkeypatch):
    monkeypatch.setenv("TROUPE_KERNELS", "portable")
    assert check.run_case(str(TROUPE), case, ["workers=2", "resources.cpus=2"]) <= check.UPDATE_TOLERANCE


def test_the_checker_notices_a_decay_that_is_a_tenth_off():
    with pytest.raises(check.Mismatch):
        check.run_case(str(TROUPE), CASES[1], ["optimizer.weight_decay=0.11"])
