"""`troupe rerun` and `fetch --code`."""

import os
import shutil

from clusters import Job
from harness import contents


def test_a_command_is_run_again_from_anywhere_as_it_was_submitted(cluster, project):
    cluster.add_machine("a", 2)
    (project.folder / "run.sh").write_text(
        "echo $WORLD_SIZE $PASSED $SET $(cat data/*); echo x >>data/one; rm $0"
    )
    (project.folder / "run.sh").chmod(0o755)
    (project.folder / "data").mkdir()
    (project.folder / "data/one").write_text("one")
    (project.folder / "data/two").symlink_to("one")
    flags = ["--env", "PASSED=p", "--set", "files=[run.sh, data]"]
    first = cluster.submit_command(1, ["sh", "run.sh"], *flags, env__SET="s").finish()
    before = contents(project.folder / "data")

    shutil.rmtree(project.folder / "data")
    (project.folder / "run.sh").write_text("exit 1")
    for upload in (cluster.state / "uploads").iterdir():
        os.utime(upload, (0, 0))
    cluster.stop_scheduler()
    cluster.start_scheduler()
    elsewhere = ["env", "-C", "/", "HOME=/nowhere"]
    second = Job(cluster, cluster.troupe("rerun", "run", "--set=env.SET=t", prefix=elsewhere).stdout.strip())
    assert (first.log(0), second.finish().log(0)) == ("1 p s oneone\n", "1 p t oneone\n")

    cluster.troupe("remove", first.id)
    third = cluster.rerun(second.id, "--env", "PASSED=q").finish()
    assert third.log(0) == "1 q t oneone\n" and third.status()["rerun_of"] == second.id

    cluster.troupe("fetch", third.id, "--code", "--out", "code")
    code = project.folder / "code"
    assert contents(code / "data") == before and (code / "data/two").is_symlink()
    assert os.access(code / "run.sh", os.X_OK)
    assert "code" in cluster.troupe("fetch", third.id, "--code", "--out", "code", status=2).stderr


def test_a_training_job_gives_what_submit_would_with_those_settings(cluster, project):
    cluster.add_node("a", 2)
    first = cluster.submit(trainer__seed=3).finish()
    other = cluster.submit(trainer__seed=3, optimizer={"name": "sgd"}).finish()
    for file in [project.job, *project.folder.glob("*.npy")]:
        file.unlink()

    assert cluster.rerun(first.id).finish().model_bytes() == first.model_bytes()
    assert cluster.rerun(first.id, optimizer={"name": "sgd"}).finish().model_bytes() == other.model_bytes()
    longer = cluster.rerun(first.id, "--resume", first.id, trainer__max_epochs=3).finish()
    assert longer.column("step") == [9, 10, 11, 12]
    assert cluster.rerun(longer.id, "--resume", "none").finish().column("step") == list(range(1, 13))
    for setting, why in [
        ("optimizer.lr=fast", "optimizer.lr: expected a number"),
        ("data.val.x=new.npy", "'new.npy' is not among the job's files"),
    ]:
        assert why in cluster.troupe("rerun", first.id, "--set", setting, status=2).stderr
