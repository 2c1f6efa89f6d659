"""docs/tutorial.md, typed into one shell as a reader would.

Each `sh` block is run as it is written. A `text` block after it has lines that it must print, in that order.
"""

import re
import subprocess

import pytest
from harness import ROOT, SANITIZED, TROUPE, Results, assert_same_training, wait_until

PAGE = (ROOT / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL)


class Shell:
    """One bash session, in a stand-in for the checkout. It exits at the first command that fails."""

    def __init__(self, project):
        (project.folder / "build").symlink_to(TROUPE.parents[1])
        (project.folder / "examples").symlink_to(ROOT / "examples")
        self.script = project.folder / "block.sh"
        self.run = project.command(
            "-e",
            program=["bash"],
            env={"HOME": str(project.folder)},
            stdin=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def type(self, commands):
        """Returns what they printed, once they have ended."""
        start, prompt = len(self.run.stdout), "(the block has ended)"
        self.script.write_text(commands)
        self.run.process.stdin.write(f"source '{self.script}' </dev/null; echo '{prompt}'\n".encode())
        self.run.process.stdin.flush()

        def has_ended():
            assert self.run.process.poll() is None, f"{commands}\nfailed:\n{self.run.stdout[start:]}"
            return prompt in self.run.stdout[start:]

        wait_until(has_ended, f"these have ended:\n{commands}")
        return self.run.stdout[start:]

    def exit(self):
        """No process may be left."""
        self.run.process.stdin.close()
        self.run.finish()


class Folder(Results):
    def __init__(self, out):
        self.out = out


def assert_shows(output, expected):
    lines = iter(output.splitlines())
    for wanted in expected.splitlines():
        pattern = ".*".join(map(re.escape, wanted.split("...")))
        assert any(re.fullmatch(pattern, line) for line in lines), f"{wanted!r} is not in:\n{output}"


def assert_every_step_once(results):
    steps = results.column("step")
    assert steps == list(range(1, len(steps) + 1))
    assert not results.events("rollback")


def test_no_block_is_passed_over():
    assert PAGE.count("```") == 2 * sum(bool(part) for block in BLOCKS for part in block)


@pytest.mark.skipif(SANITIZED, reason="sanitizers multiply the time of its 8,000 steps")
def test_the_tutorial_does_what_it_says(project):
    shell = Shell(project)
    try:
        for commands, expected in BLOCKS:
            assert_shows(shell.type(commands), expected)
        shell.exit()
    finally:
        shell.run.kill_all()

    undisturbed, killed, fetched, stopped = (
        Folder(project.folder / "troupe-tutorial" / name)
        for name in ("undisturbed", "killed", "fetched", "stopped")
    )

    first, alone, whole = (
        [each["pid"] for each in group] for group in killed.column("workers", "membership")
    )
    assert alone == first[1:] and alone[0] in whole and first[0] not in whole
    assert_every_step_once(killed)
    assert_same_training(killed, undisturbed)

    nodes = [[each["node"] for each in group] for group in fetched.column("workers", "membership")]
    assert nodes == [["a"], ["a", "b"], ["b"]]
    assert_every_step_once(fetched)
    assert fetched.checkpoints()[-1] == fetched.column("step")[-1]

    epoch_losses = stopped.column("loss")[2::3]
    assert epoch_losses[-1] < 0.05 <= min(epoch_losses[:-1])
    assert len(stopped.events("step")) < 2000
