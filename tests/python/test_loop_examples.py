"""The examples of docs/loop.md, beside the plain programs that its diffs start from."""

import re
import runpy
import sys

import pytest
import torch
from harness import ROOT

DIFFS = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/loop.md").read_text(), re.DOTALL)
EXAMPLES = {
    "own_loop.py": (DIFFS[0], ["--epochs=2", "--images=2000"], 1e-6),
    "own_gpt.py": (DIFFS[1], ["--steps=3"], 1e-3),  # in bfloat16
}


def side(hunk, left_out):
    return "".join(line[1:] or "\n" for line in hunk.splitlines(keepends=True) if line[0] != left_out)


def undo(diff, program):
    for hunk in diff.split("@@\n"):
        assert program.count(side(hunk, "-")) == 1
        program = program.replace(side(hunk, "-"), side(hunk, "+"))
    return program


@pytest.mark.parametrize("diff", DIFFS, ids=EXAMPLES)
def test_at_most_ten_lines_change(diff):
    changes = re.findall(r"(?:^[-+].*\n)+", diff, re.MULTILINE)
    assert 0 < sum(max(f"\n{each}".count(f"\n{sign}") for sign in "-+") for each in changes) <= 10


@pytest.mark.parametrize(("name", "workers"), [("own_loop.py", 1), ("own_gpt.py", 2)])
def test_an_example_ends_as_its_plain_program_does(programs, monkeypatch, name, workers):
    diff, arguments, tolerance = EXAMPLES[name]
    example, original = ROOT / "examples/pytorch" / name, programs.project.folder / name
    original.write_text(undo(diff, example.read_text()))
    assert "troupe." not in original.read_text()
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(original))
    expected = torch.load("model.pt")

    programs.project.command("run", "-n", workers, "--", *programs.python, example, *arguments).finish()
    torch.testing.assert_close(torch.load("model.pt"), expected, rtol=0, atol=tolerance)


def test_the_gpu_bundles_program_passes_on_the_cpu(programs):
    kill = programs.project.folder / "kill"
    kill.touch()
    programs.project.command(
        "run", "-n3", "--", *programs.python, ROOT / "tests/gpu/programs/torch_loop.py", kill
    ).finish()
    assert not kill.exists()
