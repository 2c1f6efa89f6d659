"""What goes along with a submitted command, and what is left at home."""

import os
import shutil
import subprocess

import pytest
from harness import probe, require


@pytest.fixture
def secrets(cluster, project):
    """A repository with three files that must not travel unasked."""
    require("git", "--version")
    subprocess.run(["git", "init", "--quiet", project.folder], check=True)
    (project.folder / ".gitignore").write_text("*.local\n")
    (project.folder / "settings.local").write_text("API_KEY=1\n")
    (project.folder / ".env").write_text("API_KEY=2\n")
    shutil.copy(cluster.file, project.folder / "cluster.yml")
    return {"settings.local", ".env", "cluster.yml"}


def listing(cluster, *flags):
    """The names that a command finds in its folder, and what `submit` said."""
    cluster.add_node("a")
    submit = cluster.troupe("submit", "-n", 1, *flags, "--", "ls", "-A")
    cluster.troupe("wait", submit.stdout.strip())
    return set(cluster.troupe("logs", submit.stdout.strip(), "--rank", 0).stdout.split()), submit.stderr


def test_secrets_are_left_out_and_named(cluster, secrets):
    names, said = listing(cluster, "--cluster", "cluster.yml")
    assert {"x.npy", ".gitignore"} <= names and not names & {*secrets, ".git"}
    assert said.startswith("left out of the upload: ") and "name it in `files`" in said
    assert "'.env' (it may hold secrets)" in said
    assert "'settings.local' (git ignores it)" in said
    assert "'cluster.yml' (it holds a cluster's token)" in said


def test_other_names_for_env_files_are_left_out(cluster, project):
    (project.folder / ".envs").mkdir()
    for name in ".env~", ".env-prod", ".env_local", ".envs/web", ".env.example":
        (project.folder / name).write_text("API_KEY=1\n")
    assert [name for name in listing(cluster)[0] if ".env" in name] == [".env.example"]


def test_rules_that_git_cannot_be_asked_about_are_refused(cluster, project):
    for name in ".git", "inner":
        (project.folder / name).mkdir()
    (project.folder / "inner/.gitignore").write_text("*.key\n")
    assert "ask git what it ignores" in cluster.troupe("submit", "-n", 1, "--", "true", status=2).stderr


def test_files_can_name_what_would_be_left_out(cluster, secrets):
    names, said = listing(cluster, "--set=files=[., .env, settings.local]")
    assert names & {*secrets, "x.npy"} == {".env", "settings.local", "x.npy"}
    assert [name for name in secrets if name in said] == ["cluster.yml"]


def test_uploads_keep_their_modes_dates_and_links(cluster, project):
    for name, mode, modified in ("best.ckpt", 0o640, 1_700_000_000), ("last.ckpt", 0o751, 1_700_003_600):
        (project.folder / name).write_text("the same bytes")
        (project.folder / name).chmod(mode)
        os.utime(project.folder / name, (modified, modified))
    (project.folder / "link").symlink_to("last.ckpt")
    cluster.add_node("a")
    job = cluster.submit_script(1, "stat -c '%a %Y' best.ckpt last.ckpt; readlink link").finish()
    assert job.log(0) == "640 1700000000\n751 1700003600\nlast.ckpt\n"


def test_an_empty_folder_is_uploaded(cluster, project):
    (project.folder / "checkpoints").mkdir()
    cluster.add_node("a")
    job = cluster.submit_script(1, "echo weights >checkpoints/1.ckpt").finish()
    assert (job.fetch() / "files/checkpoints/1.ckpt").read_text() == "weights\n"


def test_a_job_cannot_change_the_uploads_of_later_jobs(cluster, project):
    (project.folder / "notes.txt").write_text("as it was uploaded\n")
    cluster.add_node("a")
    first = cluster.submit(workers=1, files=["notes.txt"], callbacks=[probe(hook="setup", action="scribble")])
    assert (first.finish().out / "files/notes.txt").read_text() == "scribbled\n"
    assert cluster.submit_script(1, "cat notes.txt").finish().log(0) == "as it was uploaded\n"
