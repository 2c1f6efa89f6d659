"""Named tokens: who may make each call, and what an owner's settings allow."""

import os
import subprocess

import pytest
import test_dashboard
from calls import METHODS, connect
from harness import BUILD, until_exists, wait_until
from test_dashboard import JOB_ROUTES, ROUTES

scheduler_flags, site = test_dashboard.scheduler_flags, test_dashboard.site

NOT_YOURS = "belongs to another owner"
FOR_ADMINISTRATORS = "only an administrator"
UNKNOWN = "the token is missing or wrong, or has been revoked"


def requests_about(job):
    """For each method, requests that reach for a job of ann's, and what another owner is told."""
    spec = {"workers": {"min": 1, "max": 1}, "command": ["true"]}
    sources = {"RESULTS": NOT_YOURS, "UPLOADS": NOT_YOURS, "CHECKPOINTS": "workers", "WORKING_DIR": "workers"}
    files = [({"job": job, "source": each, "folder": "step-1"}, why) for each, why in sources.items()]
    by_id = "Status Original Watch Locate HoldCpus Start Cancel Scale MarkFetched Remove"
    unscoped = (
        "Attach Actor Node ReturnFiles ReturnCheckpoint Drain Clear RemoveNode "
        "CreateToken RevokeToken ChangeOwner"
    )
    return {
        **{name: [({"job": job}, NOT_YOURS)] for name in by_id.split()},
        **{name: [({}, FOR_ADMINISTRATORS)] for name in unscoped.split()},
        "List": files,
        "Fetch": files,
        "Jobs": [({"owner": "ann"}, FOR_ADMINISTRATORS)],
        "Submit": [
            ({"spec": spec, "after": [job]}, NOT_YOURS),
            ({"spec": spec, "rerun_of": job}, NOT_YOURS),
            ({"spec": {**spec, "resumed_job": job}}, NOT_YOURS),
        ],
        # These name no job. The tests below show what they give.
        **{name: [] for name in ("Upload", "Nodes", "Owners", "Dashboard", "Lease", "Room")},
    }


@pytest.fixture
def team(cluster):
    """Ann's first job has ended, and her second runs. Returns her, and bob."""
    cluster.add_node("a", 2, "--no-isolation")
    ann, bob = cluster.add_owner("ann"), cluster.add_owner("bob")
    ann.submit_script(1, "echo ann was here", "--name", "private").finish()
    ann.submit_script(1, "echo $TROUPE_WORKER; exec sleep 600", "--name", "private").await_log("\n")
    return ann, bob


def viewer_token(owner):
    return owner.troupe("dashboard").stdout.strip().rpartition("=")[2]


def test_every_call_and_route_refuses_another_owner(cluster, site, team):
    ann, bob = team
    scheduler = connect(cluster)
    assert set(requests_about(1)) == set(METHODS)
    for job in 1, 2:
        for name, requests in requests_about(job).items():
            for fields, why in requests:
                assert why in scheduler.refusal(bob.token(), name, **fields), (name, fields)

    own = bob.submit_script(1, "true", "--name", "other").finish()
    for token in bob.token(), viewer_token(bob):
        for route in JOB_ROUTES[:2] + [f"/api/differences?job={own.id}&job={{}}"]:
            assert site.ask(route.format(own.id), token)[0] == 200
            assert [site.ask(route.format(job), token) for job in (1, 2)] == [
                (404, f"job {job} {NOT_YOURS}\n") for job in (1, 2)
            ]
        assert "private" not in site.ask("/api/cluster", token)[1] + site.ask("/metrics", token)[1]
    assert [job["id"] for job in bob.json("jobs")] == [own.id]
    assert [owner["name"] for owner in bob.json("owners")] == ["bob"]
    assert "there is no job 'private'" in bob.troupe("status", "private", status=1).stderr

    deputy = cluster.add_owner("deputy", "--admin")
    for allowed in ann, cluster, deputy:
        assert allowed.troupe("logs", 1).stdout == "[rank 0] ann was here\n"
        assert allowed.json("status", "private")["state"] == "running"
        assert "private" in site.ask("/metrics", viewer_token(allowed))[1]
    assert deputy.rerun(1).status()["owner"] == "ann"


def test_a_link_only_looks_and_a_jobs_token_only_works(cluster, team):
    ann, _ = team
    scheduler = connect(cluster)
    of_job = ann.troupe("logs", 2, "--rank", 0).stdout.split()[6]
    of_link, looks = viewer_token(ann), {"Status", "Jobs", "Nodes", "Owners"}
    for name in set(METHODS) - looks:
        assert "a link to the dashboard does not open this" in scheduler.refusal(of_link, name), name

    other = {"actor": {"job": 1}}
    requests = {"Attach": other, "Actor": {"hello": other}, "List": {"job": 2}, "Fetch": {"job": 2}}
    for name in METHODS:
        assert "a job's own token does not" in scheduler.refusal(of_job, name, **requests.get(name, {})), name


def test_a_revoked_token_opens_nothing_and_a_new_one_reaches_the_same_jobs(cluster, site, team):
    ann, bob = team
    scheduler, tokens = connect(cluster), (ann.token(), viewer_token(ann))
    following = ann.start("logs", 2, "--follow")
    wait_until(lambda: following.stdout, "the log is followed")
    assert "1 job of ann's will go on" in cluster.troupe("token", "revoke", "ann").stderr
    assert "revoked" in following.finish(1).stderr

    for token in tokens:
        assert {scheduler.refusal(token, name) for name in METHODS} == {UNKNOWN}
        assert {site.ask(route, token)[0] for route in ROUTES} == {401}
    cluster.kill_scheduler()
    cluster.start_scheduler()
    assert UNKNOWN in ann.troupe("jobs", status=1).stderr and bob.json("jobs") == []

    again = cluster.add_owner("ann")
    assert [job["state"] for job in again.json("jobs")] == ["succeeded", "running"]
    assert UNKNOWN in ann.troupe("jobs", status=1).stderr
    stored = b"".join(path.read_bytes() for path in cluster.state.glob("troupe.db*"))
    assert again.token().encode() not in stored and again.token() not in cluster.scheduler.stderr


def test_an_actor_answers_only_its_owner_and_ends_with_their_token(cluster):
    cluster.add_node("a", 1, "--no-isolation")
    ann, bob = cluster.add_owner("ann"), cluster.add_owner("bob")
    plugin = os.path.relpath(BUILD / "tests/plugins/toy.so", cluster.project.folder)
    for owner in ann, bob:  # they give their actors the same names
        program = owner.start(
            "lingering", plugin, program=BUILD / "tests/actor_stories", stdin=subprocess.PIPE
        )
        program.process.communicate(b"\n")
        assert program.finish().stdout == "1 1\n"

    scheduler = connect(cluster)
    (named,) = scheduler.call(ann.token(), "Locate", name="detached")
    (location,) = scheduler.call(ann.token(), "Locate", job=named.job)
    for token in bob.token(), ann.token():
        assert scheduler.actor(location).refusal(token, "Call") == UNKNOWN
    assert scheduler.refusal(location.token, "Jobs") == UNKNOWN

    cluster.troupe("token", "revoke", "ann")
    assert "its owner's token was revoked" in cluster.troupe("wait", named.job, status=1).stderr
    assert bob.json("status", "detached")["state"] == "running"


def test_an_upload_cannot_be_claimed_by_its_digest(cluster, team):
    ann, bob = team
    scheduler = connect(cluster)
    (original,) = scheduler.call(ann.token(), "Original", job=1)
    files = [entry for part in scheduler.call(ann.token(), "List", job=1) for entry in part.entries]
    receipts = scheduler.call(bob.token(), "Submit", kind="COMMAND", spec=original.spec, files=files[:1])
    assert (receipts[-1].job, receipts[-1].missing) == (0, [0])


def test_a_link_in_results_leads_to_no_other_job(cluster, team):
    _, bob = team
    job = int(bob.submit_script(1, "ln -s ../../1/logs theirs").finish().id)
    assert (cluster.state / f"jobs/{job}/files/theirs/rank-0.log").exists()
    scheduler, query = connect(cluster), {"job": job, "source": "RESULTS"}
    assert "not a folder" in scheduler.refusal(bob.token(), "List", folder="files/theirs", **query)
    for folder, name in ("", "files/theirs/rank-0.log"), ("files/theirs", "rank-0.log"):
        assert "ann was" not in str(
            scheduler.call(bob.token(), "Fetch", folder=folder, names=[name], **query)
        )


def test_limits_hold_and_outlast_a_restart(cluster):
    cluster.add_node("a", 4, "--no-isolation", "--gpus", "0,1")
    ann, done = cluster.add_owner("ann"), cluster.home / "done"
    cluster.troupe("owner", "ann", "cpus=2", "gpus=0.5", "time_limit=1h")
    cluster.kill_scheduler()
    cluster.start_scheduler()

    for flags, why in [
        (["-n", 3], "it needs 3 CPUs, and ann may hold 2 at once"),
        (["-n", 1, "--set=resources.gpus=1"], "it needs 1 GPUs, and ann may hold 0.5 at once"),
        (["-n", 1, "--set=time_limit=2h"], "may run for at most 1h"),
        (["-n", 1, "--set=priority=1"], "ann may ask for at most 0"),
        (["-n", 1, f"--set=checkpoint.dir={cluster.state}/jobs/1"], "checkpoint_root=DIR"),
    ]:
        assert why in ann.troupe("submit", *flags, "--", "true", status=2).stderr

    ann.submit_script(2, until_exists(done)).await_state("running")
    waiting = ann.submit_script(1, "true")
    cluster.submit_script(2, "true").finish()
    assert waiting.status()["reason"] == "its owner holds 2 of a limit of 2 CPUs"
    assert [(owner["running"], owner["queued"], owner["cpus"]) for owner in ann.json("owners")] == [(1, 1, 2)]
    cluster.troupe("owner", "ann", "cpus=none")
    waiting.finish()
    done.touch()


def test_the_owner_who_has_used_less_goes_first(cluster):
    cluster.add_node("a", 1, "--no-isolation")
    ann, bob, done = cluster.add_owner("ann"), cluster.add_owner("bob"), cluster.home / "done"
    ann.submit_script(1, until_exists(done)).await_state("running")
    older, newer = ann.submit_script(1, "true"), bob.submit_script(1, "true")
    done.touch()
    assert older.finish().status()["started"] > newer.finish().status()["started"]


@pytest.mark.parametrize(
    ("words", "status", "why"),
    [
        (["token", "create", "../x"], 2, "expected a name of up to 32"),
        (["token", "create", "admin", "--out", "new.yaml"], 2, "the one in cluster.yaml"),
        (["token", "create", "ann", "--out", "job.yaml"], 2, "job.yaml exists"),
        (["token", "revoke", "admin"], 2, "cannot be revoked"),
        (["token", "revoke", "nobody"], 1, "there is no owner 'nobody'"),
        (["owner", "admin", "gpu=1"], 2, "did you mean 'gpus'?"),
        (["owner", "admin", "cpus=1", "weight=0"], 2, "weight: expected a number"),
    ],
)
def test_a_mistake_changes_nothing(cluster, words, status, why):
    before = cluster.troupe("owners").stdout
    assert why in cluster.troupe(*words, status=status).stderr
    assert cluster.troupe("owners").stdout == before
