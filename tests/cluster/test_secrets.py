"""A secret reaches the workers' environment, and nothing that is stored or shown."""

import hashlib

import pytest
import test_dashboard
from harness import until_exists
from test_dashboard import ROUTES

scheduler_flags, site = test_dashboard.scheduler_flags, test_dashboard.site

SECRET = "not-a-real-key-51c07e"
PROOF = hashlib.sha256(SECRET.encode()).hexdigest()
SAYS_IT = 'printf %s "$KEY" | sha256sum; env; printf %s "$KEY" | dd bs=1 status=none'


@pytest.fixture(autouse=True)
def exported(cluster, monkeypatch):
    """For clients alone, since a node would pass its own on."""
    cluster.add_machine("a")
    monkeypatch.setenv("KEY", SECRET)


def files_with_it(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def test_it_is_in_no_file_listing_or_page(cluster, project, site):
    go = cluster.home / "go"
    first = cluster.submit_script(1, until_exists(go))
    job = cluster.submit_script(1, f'{SAYS_IT}; echo "bad key $KEY" >&2; exit 1', "--secret", "KEY")
    assert files_with_it(cluster.home) == []  # though it must outlast a restart
    cluster.kill_scheduler()
    cluster.start_scheduler("--dashboard", site.parts.netloc, env={"KEY": ""})
    go.touch()
    first.finish()

    log = job.finish(1).log(0)
    assert log.startswith(PROOF) and "\nKEY=[secret KEY]\n" in log and log.endswith("\n[secret KEY]")
    assert job.status()["failure"]["summary"] == "bad key [secret KEY]"
    for words in ["jobs"], ["jobs", "--json"], ["status", 2], ["events", 2], ["logs", 2], ["nodes"]:
        cluster.troupe(*words)
    cluster.troupe("fetch", job.id, "--code", "--out", "code")
    job.fetch()
    assert files_with_it(cluster.home, project.folder) == []  # the second has all that troupe has printed
    assert not any(SECRET in site.ask(route.replace("/1", "/2"))[1] for route in ROUTES)


def test_a_rerun_needs_it_again(cluster, monkeypatch):
    cluster.submit_script(1, 'printf %s "$KEY" | sha256sum', secrets=["KEY"]).finish()
    assert cluster.rerun(1).finish().log(0).startswith(PROOF)
    monkeypatch.delenv("KEY")
    assert "KEY is not set here; export it first" in cluster.troupe("rerun", 1, status=2).stderr


def test_an_administrators_rerun_gives_another_owner_no_secret_unasked(cluster):
    job = cluster.add_owner("ann").submit_script(9, "true", secrets=["KEY"])
    assert "the job is ann's, who could read your 'KEY'" in cluster.troupe("rerun", job.id, status=2).stderr
    assert cluster.rerun(job.id, "--secret", "KEY").status()["owner"] == "ann"
    assert "no job 'sh' of your own" in cluster.troupe("remove", "sh", status=1).stderr


def test_run_masks_it_too(project):
    run = project.command(
        "run", "-n", 1, "--secret", "KEY", "--out", "out", "--", "sh", "-c", SAYS_IT
    ).finish()
    assert PROOF in run.stdout and files_with_it(project.folder) == []


def test_what_could_not_be_kept_secret_is_refused(cluster):
    for words, env, why in [
        (["KEY", "--", "echo", SECRET], {}, "is also in the command"),
        ([f"KEY={SECRET}", "--", "true"], {}, "expected only the names of variables"),
        (["KEY", "--", "true"], {"KEY": "1234"}, "anything shorter cannot be masked"),
    ]:
        said = cluster.troupe("submit", "-n", 1, "--secret", *words, env=env, status=2).stderr
        assert why in said and SECRET not in said
    assert cluster.json("jobs") == []
