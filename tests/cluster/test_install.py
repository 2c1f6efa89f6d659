"""`cmake --install`, and the tree once it has been moved."""

import re

import pytest
from harness import BUILD, SANITIZED
from installed import assert_usable, shell

pytestmark = pytest.mark.skipif(SANITIZED, reason="users' programs do not link the sanitizers")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    shell(f"cmake --install {BUILD} --prefix first && mv first moved", folder)
    return folder / "moved"


def test_it_works_after_a_move(prefix, tmp_path):
    assert_usable(prefix, tmp_path)


def test_the_man_page_is_well_formed_and_has_every_command(prefix):
    page = shell("zcat share/man/man1/troupe.1.gz | groff -man -Tascii -P-cbou -ww 2>&1", prefix)
    commands = re.findall(r"^  (\w+) ", shell("bin/troupe --help", prefix), re.MULTILINE)
    assert "warning" not in page and "--dashboard" in page and "trainer.zero_stage" in page
    assert len(commands) > 20 and all(f"troupe {command}\n" in page for command in commands)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sc", "scheduler scale"),
        ("run --r", "--requirements --resume"),
        ("run x --set trainer.ze", "trainer.zero_stage="),
    ],
)
def test_completion(prefix, typed, offered):
    script = f"COMP_WORDS=(troupe {typed}) COMP_CWORD={len(typed.split())}; _troupe; echo ${{COMPREPLY[*]}}"
    assert shell(f". share/bash-completion/completions/troupe; {script}", prefix) == f"{offered}\n"
