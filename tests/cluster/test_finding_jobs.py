"""`troupe jobs` with its filters, and names in place of ids."""

import datetime
import getpass
import re

import pytest


def ids(cluster, *flags):
    return [int(job["id"]) for job in cluster.json("jobs", *flags)]


def states(cluster):
    return [job["state"] for job in cluster.json("jobs")]


def test_jobs_are_listed_with_who_when_and_what_and_filtered(cluster, project):
    cluster.add_node("a")
    (project.folder / "train.sh").write_text('exit "$1"')
    for status in 0, 3:
        cluster.submit_command(1, ["sh", "train.sh", status, "it's"]).finish(int(status > 0))
    cluster.submit(optimizer__lr=0.5)
    cluster.troupe("cancel", cluster.submit("--name", "100%_[a]").id)

    today = f"(?:{datetime.date.today()}|{datetime.date.today() - datetime.timedelta(1)})"
    rows = [re.split("  +", line) for line in cluster.troupe("jobs").stdout.splitlines()]
    assert rows[0] == "ID NAME OWNER STATE SUBMITTED TIME WORKERS STEP COMMAND WHY".split()
    assert rows[2][:4] == ["2", "train", f"admin ({getpass.getuser()})", "failed"]
    assert re.fullmatch(rf"{today} \d\d:\d\d", rows[2][4]) and rows[2][8] == "sh train.sh 3 'it'\\''s'"
    assert cluster.json("status", 3)["command"] == "job.yaml --set optimizer.lr=0.5"

    assert ids(cluster, "--state", "failed,queued") == [2, 3]
    assert ids(cluster, "--name", "tr*") == [1, 2] and ids(cluster, "--name", "100%_[a]") == [4]
    assert ids(cluster, "--name", "tr*", "--state", "succeeded") == [1] and ids(cluster, "--name", "%") == []
    assert ids(cluster, "--since", "1h") == ids(cluster, "--since", "yesterday") == [1, 2, 3, 4]
    assert ids(cluster, "--since", "2999-01-01 09:00") == [3] and ids(cluster, "--limit", 1) == [3, 4]
    for flags, why in [
        (["--state", "faild"], "did you mean 'failed'?"),
        (["--since", "2027-02-30"], "--since: expected a time such as"),
        (["--since", "7"], "--since: expected a time such as"),
    ]:
        assert why in cluster.troupe("jobs", *flags, status=2).stderr


def test_a_name_stands_for_the_newest_job_unless_that_could_do_harm(cluster):
    for name in "a", "b", "b", "c":
        cluster.submit("--name", name)
    assert cluster.json("status", "b")["id"] == "3"
    assert "such as 2 and 3; give their ids" in cluster.troupe("cancel", "a", "b", status=1).stderr
    assert "there is no job 'd'" in cluster.troupe("cancel", "a", "d", status=1).stderr
    assert states(cluster) == ["queued"] * 4

    assert "there is no job 9" in cluster.troupe("cancel", "a", 9, 3, status=1).stderr
    cluster.troupe("cancel", "b")
    assert states(cluster) == ["cancelled"] * 3 + ["queued"]
    assert "several jobs are named 'b'" in cluster.troupe("remove", "b", status=1).stderr
    cluster.troupe("remove", "a", 2)
    assert ids(cluster) == [3, 4]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python3 -u tools/fine-tune.py --config base.py", "fine-tune"),
        ("python3 -m package.train", "train"),
        ("env A=b.py sh run.sh", "run"),
        ("python3 -c pass other.py", "python3"),
        ("cat notes.py", "cat"),
    ],
)
def test_a_command_is_named_after_its_script(cluster, command, name):
    assert cluster.submit_command(1, command.split()).status()["name"] == name
