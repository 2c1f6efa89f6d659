"""A Trainer's checkpoints of the first release must resume in every later one."""

import pytest
import torch
import troupe
from harness import ROOT
from plain import column, mlp
from safetensors.torch import load_file
from stored_trainers import job

STORED = ROOT / "tests/stored/trainer-1"

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.mark.parametrize("name", ["plain", "stepped", "lightning"])
def test_it_ends_as_it_would_have_then(name):
    module, keys, data = job(name)
    trainer = troupe.Trainer(**keys)
    trainer.fit(module, **data, resume=STORED / name)

    last = 9 if name == "stepped" else 12
    assert column(trainer, "step") == list(range(7, last + 1)) and keys["callbacks"][0].steps == last
    expected = {
        key.removeprefix(f"{name}/"): each
        for key, each in load_file(STORED / "expected.safetensors").items()
        if key.startswith(name)
    }
    torch.testing.assert_close(module.state_dict(), expected, rtol=1e-3, atol=1e-5)


def test_another_model_is_refused():
    _, keys, data = job("plain")
    with pytest.raises(troupe.Refused, match="of another model"):
        troupe.Trainer(**keys).fit(mlp(), **data, resume=STORED / "plain")
