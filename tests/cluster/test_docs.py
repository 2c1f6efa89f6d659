"""Every command, job file and link that the docs show."""

import re
import shlex
import shutil
import subprocess

import pytest
import yaml
from harness import ROOT, SANITIZED, TROUPE, as_flags

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FASHION = ROOT / "examples/fashion/job.yaml"
ELASTIC = ROOT / "examples/elastic/job.yaml"

# Other tests run these, or their like: the first word, and where.
ELSEWHERE = {
    "cc": "test_the_compilers_lines",
    "cmake": "test_install.py, and ./dev itself",
    "gpu-bundle/run": "test_gpu_bundle.py",
    "make": "test_install.py",
    "python": "tests/python/test_loop_examples.py",
    "pip": "tests/packages",
    "sudo": "tests/packages",
    "srun": "tests/slurm",
    "./count": "test_actors.py",
}
NOT_OURS = ("scp", "export", "ctest")


def blocks(language):
    return [
        block
        for page in PAGES
        if page.name != "tutorial.md"  # which test_tutorial.py runs
        for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    ]


LINES = [
    part
    for block in blocks("sh")
    for line in block.splitlines()
    for part in line.split(" && ")
    if not line.startswith("#")
]


@pytest.mark.parametrize("line", LINES)
def test_a_command_is_one_that_works(project, line):
    program, *words = shlex.split(re.sub(r"^[A-Z_]+=\S+ ", "", line), comments=True)
    if program == "./dev":
        assert (
            f"\n  {words[0]} "
            in subprocess.run([ROOT / "dev", "help"], capture_output=True, text=True).stdout
        )
    elif program == "troupe":
        assert "usage: troupe" in project.command(words[0], "--help", *words[1:]).finish().stdout
        settings = [
            f"--set={value}" for flag, value in zip(words, words[1:], strict=False) if flag == "--set"
        ]
        if settings and "job.yaml" in words:
            project.command("check", "job.yaml", *settings).finish()
    else:
        assert program in (*ELSEWHERE, *NOT_OURS)


@pytest.mark.skipif(SANITIZED, reason="users' programs do not link the sanitizers")
def test_the_compilers_lines(project):
    for name in ("include", "examples", "build"):
        (project.folder / name).symlink_to(TROUPE.parents[1] if name == "build" else ROOT / name)
    for line in LINES:
        if line.startswith("cc "):
            subprocess.run(line, shell=True, cwd=project.folder, check=True)
    assert shutil.which("count", path=project.folder)


@pytest.mark.parametrize("block", blocks("yaml"))
def test_a_job_file_or_part_of_one_passes_check(project, block):
    project.command("check", "job.yaml", *as_flags(yaml.safe_load(block))).finish()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                target
            )
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_reference_of_keys_is_current(project):
    assert project.command("keys", "--markdown").finish().stdout in (ROOT / "docs/job-file.md").read_text()


def test_the_readmes_jobs_are_the_examples():
    job, elastic_lines = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert job in FASHION.read_text()
    assert set(elastic_lines.splitlines()) <= set(ELASTIC.read_text().splitlines())
