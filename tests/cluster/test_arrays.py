"""`submit --array` and `--after`."""

import pytest
from harness import until_exists


def test_an_array_has_a_job_for_each_index_and_runs_so_many_at_once(cluster):
    cluster.add_node("a", 4)
    go = cluster.home / "go"
    script = f"echo $TROUPE_ARRAY_INDEX; {until_exists(go)}; [ $TROUPE_ARRAY_INDEX$MENDED != 20 ]"
    jobs = cluster.submit_array("1,10-30:10%2", script, "--name", "sweep")
    jobs[1].await_state("running")
    cluster.kill_scheduler()
    cluster.start_scheduler()
    cluster.submit_script(1, "true").finish()
    assert [job.status()["state"] for job in jobs] == ["running", "running", "queued", "queued"]
    assert cluster.json("status", "sweep[30]")["reason"] == "its array may run 2 at once"
    assert "choose one of its jobs, as in 'sweep[1]'" in cluster.troupe("logs", "sweep", status=1).stderr

    go.touch()
    assert cluster.troupe("wait", "sweep", status=1).stderr.count("failed") == 1
    assert [job.log(0) for job in jobs] == ["1\n", "10\n", "20\n", "30\n"]
    assert cluster.rerun("sweep[10]").finish().log(0) == "10\n"
    assert "job 3 failed" in cluster.troupe("wait", "sweep", status=1).stderr
    mended = cluster.rerun("sweep[20]", "--env", "MENDED=1")
    cluster.troupe("wait", "sweep")
    assert cluster.json("status", "sweep[20]")["id"] == mended.id
    assert "several jobs are named" in cluster.troupe("remove", "sweep[20]", status=1).stderr
    cluster.troupe("remove", "sweep")
    assert [job["name"] for job in cluster.json("jobs")] == ["sh"]


@pytest.mark.parametrize(
    ("indices", "why"),
    [("9-0", "must rise"), ("0-3,2", "the index 2 twice"), ("0-10000", "up to 10000"), ("0-9%0", "expected")],
)
def test_a_bad_array_queues_nothing(cluster, indices, why):
    assert why in cluster.troupe("submit", "job.yaml", "--array", indices, status=2).stderr
    assert cluster.json("jobs") == []


def test_a_job_waits_for_others_to_succeed_through_a_restart(cluster):
    go = cluster.home / "go"
    cluster.add_node("a", 4)
    first = cluster.submit_array("0-1", until_exists(go), "--name", "prepare")
    second = cluster.submit_script(1, f"test -e {go}", "--after", "prepare")
    cluster.kill_scheduler()
    cluster.start_scheduler()
    assert second.status()["reason"] == "it waits for job 1 and 1 more to succeed"
    go.touch()
    assert second.finish().status()["started"] >= max(job.status()["ended"] for job in first)
    cluster.submit_script(1, "true", "--after", second.id).finish()


def test_a_failure_goes_down_a_chain(cluster):
    chain = [cluster.submit_script(1, "false")]
    for _ in range(2):
        chain.append(cluster.submit_script(1, "true", "--after", chain[-1].id))
    cluster.add_node("a")
    chain.append(cluster.submit_script(1, "true", "--after", chain[-1].finish(1).id))
    for earlier, later in zip(chain, chain[1:], strict=False):
        status = later.finish(1).status()
        assert status["error"] == f"it was to run after job {earlier.id}, which failed"
        assert status["state"] == "failed" and "started" not in status
    assert "--after: there is no job 9" in cluster.troupe("submit", "job.yaml", "--after", 9, status=2).stderr
