"""An agent that runs as root gives each owner's jobs a Unix user of their own."""

import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import SANITIZED, TROUPE_WITH_FAULTS, after, contents, until_exists

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")

FIRST_UID = 60600
PRIVATE = "only ann may see this"


@pytest.fixture
def public():
    """A folder that every user can reach, as pytest's own are not."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def owners(public, cluster):
    cluster.add_node("a", 2, "--work", public / "work")
    return cluster.add_owner("ann"), cluster.add_owner("bob")


def test_one_owners_job_cannot_reach_anothers(public, cluster, owners):
    ann, bob = owners
    (cluster.project.folder / "data.txt").write_text(PRIVATE)
    script = (
        "for to in . $HOME $TROUPE_SCRATCH; do cp data.txt $to/copy; chmod 666 $to/copy; done; echo $$ >&2"
    )
    script += f"; id -u >/dev/stdout; {until_exists(public / 'done')}"
    hers = ann.submit_script(1, script, "--env", f"HERS={PRIVATE}")
    hers.await_log(f"{FIRST_UID}\n")
    (cluster.project.folder / "data.txt").unlink()

    pid = hers.status()["workers"][0]["pid"]
    files = [path for path in public.rglob("*") if path.is_file() and PRIVATE.encode() in path.read_bytes()]
    assert len(files) == 5  # the upload, its copy in the cache, and those three
    files += [
        f"/proc/{pid}/environ",
        f"/proc/{pid}/cwd/copy",
        f"/proc/{cluster.nodes['a'].process.pid}/environ",
    ]
    links = "; ".join(f"ln -s {path} link-{i}; ln {path} hard-{i}" for i, path in enumerate(files))
    his = bob.submit_script(1, f"id -u; cat {' '.join(map(str, files))}; kill {pid}; {links}; echo mine >own")
    assert his.finish().log(0) == f"{FIRST_UID + 1}\n"
    errors = (his.out / "logs/rank-0.err").read_text().splitlines()
    assert [line.endswith("Permission denied") for line in errors[: len(files)]] == [True] * len(files)
    assert "not permitted" in errors[len(files)]
    assert [path.name for path in (his.out / "files").iterdir() if not path.is_symlink()] == ["own"]

    (public / "done").touch()
    assert contents(hers.finish().fetch() / "files") == {"copy": PRIVATE}
    assert cluster.submit_script(1, "id -u").finish().log(0) == "0\n"


def test_an_owner_can_have_an_account_of_the_machine(cluster, owners):
    ann, _ = owners
    cluster.troupe("owner", "ann", "unix_user=nobody")
    assert ann.submit_script(1, "id -u").finish().log(0) == f"{pwd.getpwnam('nobody').pw_uid}\n"
    for user, why in ("root", "the unix_user of ann is root"), ("no-such", "has no user 'no-such'"):
        cluster.troupe("owner", "ann", f"unix_user={user}")
        assert why in ann.submit_script(1, "true").finish(1).status()["error"]


def test_training_runs_as_the_owner_too(cluster, owners):
    ann, _ = owners
    if SANITIZED or subprocess.run(["test", "-x", TROUPE_WITH_FAULTS], user=FIRST_UID).returncode != 0:
        pytest.skip("other users cannot run this build")
    job = ann.submit(checkpoint__every_steps=4).finish()
    assert job.checkpoints()[-1] == 8 and job.model_bytes() == cluster.submit().finish().model_bytes()


def test_a_job_is_refused_if_it_could_read_the_clusters_token(public, cluster):
    exposed = Path(shutil.copy(cluster.file, public))
    cluster.add_node("a", 1, "--work", public / "work", "--cluster", exposed)
    exposed.chmod(0o644)
    job = cluster.add_owner("ann").submit_script(1, f"cat {exposed}").finish(1)
    assert "`chmod 600` that file" in job.status()["error"] and not job.log(0)


def test_a_job_inherits_no_file_that_the_agent_was_started_with(public, cluster):
    cluster.add_node("a", 1, "--work", public / "work", prefix=after(f"exec 7<{cluster.file}"))
    assert not cluster.add_owner("ann").submit_script(1, "cat <&7").finish(1).log(0)


def test_the_administrator_is_told_of_a_node_that_does_not_isolate(cluster):
    cluster.add_node("a", 1, "--no-isolation")
    assert "node a runs all jobs as one Unix user" in cluster.troupe("token", "create", "ann").stderr
