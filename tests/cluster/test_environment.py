"""How a command or a plugin is started, and the environment that it finds."""

import os
import shutil
import subprocess
import sys

from clusters import Cluster
from harness import ROOT, until_exists

NEEDS_A_LIBRARY = """
#include <troupe/callback.h>
int answer(void);
static troupe_status ask(void *self, troupe_trainer *trainer)
{
    return answer() == 42 ? TROUPE_OK : troupe_fail(trainer, "another answer");
}
TROUPE_CALLBACK("asker", TROUPE_HOOK(on_train_epoch_end, ask));
"""


def callbacks_with_a_library(project, *link_flags):
    """One callback, which needs the libanswer.so beside it."""
    for name, source, flags in [
        ("libanswer.so", "int answer(void) { return 42; }", []),
        ("asker.so", NEEDS_A_LIBRARY, ["-L.", "-lanswer", *link_flags]),
    ]:
        command = ["cc", "-shared", "-fPIC", "-I", ROOT / "include", "-xc", "-", *flags, "-o", name]
        subprocess.run(command, input=source, text=True, cwd=project.folder, check=True)
    return [{"plugin": "./asker.so"}]


def test_a_command_in_one_pair_of_quotes_is_explained(cluster):
    cluster.add_node("a")
    said = cluster.troupe("submit", "-n", 1, "--wait", "--", "echo hello", status=2).stderr
    assert "leave the quotes out, or put `sh -c` before it" in said


def test_pwd_is_a_submitted_commands_own_folder(cluster, project):
    cluster.add_node("a", env={"PWD": str(project.folder)})
    script = "import os; print(os.path.realpath(os.environ['PWD'])); print(os.getcwd())"
    named, real = cluster.submit_command(1, [sys.executable, "-c", script]).finish().log(0).splitlines()
    assert named == real != str(project.folder)


def test_env_values_can_use_the_nodes_variables(cluster):
    cluster.add_node("a", env={"SCRATCH": "/fast"})
    env = {"PATH": "bin:${PATH}", "CACHE": "${SCRATCH}/cache", "PLAIN": "$${SCRATCH} $SCRATCH"}
    job = cluster.submit_command(1, [shutil.which("printenv"), *env], env=env).finish()
    assert job.log(0).splitlines() == [f"bin:{os.environ['PATH']}", "/fast/cache", "${SCRATCH} $SCRATCH"]


def test_a_variable_that_the_node_lacks_is_named(cluster):
    cluster.add_node("a")
    job = cluster.submit_script(1, "true", env={"CACHE": "${NO_SUCH}/cache"}).finish(1)
    assert "env.CACHE: NO_SUCH is not set there" in job.status()["error"]


def test_cuda_visible_devices_in_a_submitted_jobs_env_is_refused(cluster):
    said = cluster.troupe(
        "submit", "-n", 1, "--set=env.CUDA_VISIBLE_DEVICES=3", "--", "true", status=2
    ).stderr
    assert "env.CUDA_VISIBLE_DEVICES" in said and "ask for them with resources.gpus" in said


def test_gloo_and_nccl_are_told_the_interface_of_the_nodes_address(network, project, monkeypatch):
    chosen = {"GLOO_SOCKET_IFNAME": "chosen", "NCCL_SOCKET_IFNAME": "ib"}
    for name in chosen:
        monkeypatch.delenv(name, raising=False)
    cluster = Cluster(project)
    cluster.prefix = network.add_host("head")
    cluster.start_scheduler("--listen", "10.77.0.2:0")
    cluster.add_node("a", prefix=network.add_host("a"))
    cluster.add_node("b", prefix=network.add_host("b"), env=chosen)
    job = cluster.submit_script(2, "echo $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME $MASTER_ADDR").finish()
    assert [job.log(0), job.log(1)] == ["eth0 =eth0 10.77.0.3\n", "chosen ib 10.77.0.3\n"]
    cluster.shut_down()


def test_two_ranks_run_side_by_side(project):
    """A supervisor that kept its parent's descriptors would hold up the second."""
    meeting = f"touch here-$RANK; {until_exists('here-0')}; {until_exists('here-1')}"
    project.command("run", "-n", 2, "--", "sh", "-c", meeting).finish()


def test_a_plugin_finds_its_library_by_the_jobs_env(project):
    callbacks = callbacks_with_a_library(project)
    assert "libanswer.so" in project.refusal(callbacks=callbacks)
    project.train(callbacks=callbacks, env={"LD_LIBRARY_PATH": str(project.folder)})


def test_a_library_that_a_plugin_brings_is_asked_for(cluster, project):
    cluster.add_node("a", 2)
    callbacks = callbacks_with_a_library(project, "-Wl,-rpath,$ORIGIN")
    error = cluster.submit(callbacks=callbacks).finish(1).status()["error"]
    assert "libanswer.so" in error and "in the job's `files`" in error
    cluster.submit(callbacks=callbacks, files=["libanswer.so"]).finish()
