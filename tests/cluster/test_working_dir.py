"""A command's folder follows it from node to node, as if the disk were shared."""

import re

import pytest
from harness import contents, until_exists, wait_until

RESUMES = "echo from $(cat step || echo 0); [ -e step ] && exit; echo 900 >step; echo saved; exec sleep 600"


def unless_second(first, second):
    """A script that does `first` and waits, but does `second` on a node that has IS_SECOND set."""
    return f'if [ "$IS_SECOND" ]; then {second}; else {first}; echo waiting; sleep 600; fi'


def shut_down(node):
    node.process.terminate()
    node.finish()


@pytest.mark.parametrize("second", ["a", "b"], ids=["the same node", "another node"])
def test_a_command_finds_its_checkpoint_after_its_node_is_shut_down(cluster, second):
    first = cluster.add_machine("a")
    job = cluster.submit_script(1, RESUMES, recovery__max_restarts=1)
    job.await_log("saved")
    shut_down(first)
    cluster.add_machine(second)
    assert re.findall(r"from (\d+)", job.finish().log(0)) == ["0", "900"]


def test_a_commands_checkpoint_outlives_its_node(cluster):
    first = cluster.add_machine("a")
    job = cluster.submit_script(1, RESUMES, recovery={"max_restarts": 1, "timeout": "2s"})
    job.await_file("step")
    first.kill_all()
    cluster.add_machine("b")
    assert re.findall(r"from (\d+)", job.finish().log(0)) == ["0", "900"]


def test_a_gang_that_grows_finds_its_checkpoint_on_every_rank_and_keeps_its_rank_0(cluster):
    cluster.add_machine("b", env={"NODE": "b"})
    script = (
        '[ $WORLD_SIZE = 2 ] && exec echo "$NODE from $(cat step)"; echo 900 >step; echo saved; sleep 600'
    )
    job = cluster.submit_script("1:2", script)
    job.await_log("saved")
    cluster.add_machine("a", env={"NODE": "a"})
    job.finish()
    assert [job.log(rank).splitlines()[-1] for rank in (0, 1)] == ["b from 900", "a from 900"]


@pytest.mark.parametrize("end", ["killed", "shut down"])
def test_a_half_written_file_never_replaces_the_whole_one(cluster, end):
    first, gate = cluster.add_machine("a"), cluster.home / "gate"
    writes = f"echo whole >model; {until_exists(gate)}; exec 3>model; echo half written >&3; touch later"
    script = unless_second(writes, "echo found $(cat model)")
    job = cluster.submit_script(1, script, recovery={"max_restarts": 1, "timeout": "2s"})
    job.await_file("model")
    gate.touch()
    job.await_file("later")
    if end == "killed":
        first.kill_all()
    else:
        shut_down(first)
        assert contents(job.out / "files-by-node") == {"a/model": "half written\n"}

    cluster.add_machine("b", env={"IS_SECOND": "1"})
    assert job.finish().log(0).endswith("found whole\n")
    assert (job.fetch() / "files/model").read_text() == "whole\n"


def test_what_a_node_kept_while_the_scheduler_was_away_is_there_when_the_job_starts_again(cluster):
    first, gate, saved = cluster.add_machine("a"), cluster.home / "gate", cluster.home / "saved"
    writes = f"mkdir draft; echo 1 | tee model other draft/shard; {until_exists(gate)}; "
    writes += f"echo 2 >model; mv draft final; exec 3>other; touch {saved}"
    reads = "echo found $(cat model other */shard) */; echo 3 >other"
    job = cluster.submit_script(1, unless_second(writes, reads), recovery__max_restarts=1)
    for name in "model", "other", "draft/shard":
        job.await_file(name)
    cluster.stop_scheduler()
    gate.touch()
    wait_until(saved.exists, "it has saved")
    shut_down(first)

    cluster.start_scheduler().add_machine("a", env={"IS_SECOND": "1"})
    assert job.finish().log(0).endswith("found 2 1 1 final/\n")
    assert contents(job.out / "files-by-node") == {"a/other": ""}


def test_what_a_command_removes_or_renames_is_gone_after_a_move(cluster):
    first, gate = cluster.add_machine("a"), cluster.home / "gate"
    changes = f"mkdir old; touch old/1 draft; {until_exists(gate)}; rm -r old x.npy; mv draft final"
    script = unless_second(changes, "ls >listing")
    job = cluster.submit_script(1, script, files=["x.npy", "y.npy"], recovery__max_restarts=1)
    job.await_file("old/1")
    job.await_file("draft")
    gate.touch()
    job.await_log("waiting")
    shut_down(first)

    cluster.add_machine("b", env={"IS_SECOND": "1"})
    assert contents(job.finish().fetch() / "files") == {"final": "", "listing": "final\nlisting\ny.npy\n"}


def test_modes_dates_links_and_empty_folders_follow_a_command_and_come_back(cluster):
    first = cluster.add_machine("a")
    makes = "mkdir -m 750 empty; echo 3 >3.ckpt; chmod 741 3.ckpt; ln -s 3.ckpt last.ckpt"
    makes += "; touch -d @1700000000 3.ckpt empty"
    script = unless_second(makes, "stat -c '%a %Y' 3.ckpt empty; readlink last.ckpt")
    job = cluster.submit_script(1, script, recovery__max_restarts=1)
    job.await_log("waiting")
    shut_down(first)
    cluster.add_machine("b", env={"IS_SECOND": "1"})
    assert job.finish().log(0).endswith("741 1700000000\n750 1700000000\n3.ckpt\n")

    files = job.fetch() / "files"
    found = [(files / name).stat() for name in ("3.ckpt", "empty")]
    assert [(info.st_mode, info.st_mtime) for info in found] == [(0o100741, 1.7e9), (0o40750, 1.7e9)]
    assert (files / "last.ckpt").readlink().name == "3.ckpt" and (files / "last.ckpt").read_text() == "3\n"


def test_a_command_goes_on_from_an_earlier_ones_folder(cluster):
    cluster.add_node("a")
    counts = "echo $(($(cat step || echo 0) + 1)) >step"
    first = cluster.submit_script(1, f"{counts}; echo kept >notes; exit 1").finish(1)
    second = cluster.submit_script(1, counts, "--resume", first.id).finish()
    assert contents(second.fetch() / "files") == {"step": "2\n", "notes": "kept\n"}
    assert contents(first.fetch() / "files") == {"step": "1\n", "notes": "kept\n"}


def test_an_upload_that_was_edited_since_wins_over_what_the_earlier_job_made_of_it(cluster, project):
    cluster.add_node("a")
    for name in "edited", "unedited":
        (project.folder / name).write_text("uploaded\n")
    first = cluster.submit_script(1, "echo written | tee edited unedited").finish()
    (project.folder / "edited").write_text("mended\n")
    second = cluster.submit_script(1, "cat edited unedited", "--resume", first.id).finish()
    assert second.log(0) == "mended\nwritten\n"


def test_a_job_that_runs_cannot_be_resumed(cluster):
    waiting = cluster.submit_script(1, "true")
    said = cluster.troupe("submit", "-n", 1, "--resume", waiting.id, "--", "true", status=2).stderr
    assert f"job {waiting.id} has not ended" in said
