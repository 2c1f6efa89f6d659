"""A job's Python requirements, and --env. No test reaches an index."""

import json
import os
import shutil
import signal

import pytest
from harness import as_flags, contents, until_exists, wait_until
from programs import STEPS
from wheels import Base, hash_option, make_source_tree, make_wheel

UNMET = "you require absent"  # uv's words


def showing(*modules):
    return ["python", "-c", f"print(*(__import__(name).VALUE for name in {modules}))"]


def log(job, rank):
    """Its stdout and stderr."""
    return "".join(path.read_text() for path in sorted(job.out.glob(f"logs/rank-{rank}.*")))


class Machine:
    """What a test's nodes have: the base Python, a cache, and a folder of wheels in place of an index."""

    def __init__(self, folder):
        self.folder, self.base, self.index = folder, Base(folder / "base"), folder / "index"
        self.gate = folder / "gate"
        make_wheel(self.index, "small", "1", needs=["heavy"], script=True)
        make_wheel(self.index, "heavy", "2")

    def env(self, name="a"):
        path = f"{self.base.bin}:{os.defpath}"
        return {"PATH": path, "XDG_CACHE_HOME": str(self.folder / name), "UV_FIND_LINKS": str(self.index)}

    def entries(self, name="a"):
        return sorted((self.folder / name).glob("troupe/environments-1/*-*"))

    def builds(self):
        """The processes that have begun to build a source tree, in jobs with a GATE."""
        path = self.gate.with_suffix(".builds")
        return list(map(int, path.read_text().split())) if path.exists() else []


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    machine = Machine(tmp_path_factory.mktemp("machine"))
    for name in [name for name in os.environ if name.startswith("UV_")] + ["TROUPE_PYTHON", "PYTHONPATH"]:
        monkeypatch.delenv(name, raising=False)
    (machine.folder / "uv.toml").write_text("no-index = true\noffline = true\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(machine.folder / "uv.toml"))
    return machine


@pytest.fixture
def start(project, machine):
    def start(command, *flags, workers=1, on="a", **settings):
        words = ("run", "-n", workers, *flags, *as_flags(settings), "--", *command)
        return project.command(*words, env=machine.env(on))

    return start


# Building once


def test_a_second_job_installs_nothing_even_after_the_agent_restarts(cluster, machine):
    before = machine.base.files()
    node = cluster.add_node("a", 2, env=machine.env())
    first = cluster.submit_command(2, showing("small", "heavy"), requirements=["small"]).finish()
    assert f"[troupe: installed small==1, over {machine.base.python}]" in log(first, 0)
    assert "[troupe: reused small==1," in log(first, 1) and "1 1\n" in log(first, 1)
    assert machine.base.files() == before and not contents(first.out / "files")

    node.process.terminate()
    node.finish()
    (machine.base.bin / "uv").unlink()
    cluster.add_node("a", 2, env=machine.env())
    second = cluster.submit_command(1, showing("small"), requirements=["small"]).finish()
    assert "reused small==1" in log(second, 0) and "install" not in log(second, 0)
    assert len(machine.entries()) == 1


def test_jobs_that_start_together_share_one_build(start, machine, project):
    make_source_tree(project.folder / "own")
    runs = [start(showing("own"), f"--env=GATE={machine.gate}", requirements=["./own"]) for _ in range(2)]
    wait_until(lambda: any("waiting for another worker" in run.stderr for run in runs), "one waits")
    machine.gate.touch()
    assert [run.finish().stdout for run in runs] == ["1\n", "1\n"]
    assert len(machine.builds()) == 1 and not (project.folder / "own/litter").exists()

    (project.folder / "own/slurm-7.out").touch()
    assert "reused own==1" in start(showing("own"), requirements=["./own"]).finish().stderr


def test_a_later_node_gets_the_versions_of_the_first(cluster, machine):
    """Its index has a newer one by then, which it has even installed for another job."""
    cluster.add_node("a", env=machine.env("a"))
    shutil.copytree(machine.index, newer := machine.folder / "newer")
    make_wheel(newer, "small", "2")
    b = machine.env("b") | {"UV_FIND_LINKS": str(newer)}
    alone = cluster.project.command(
        "run", "-n", 1, "--set=requirements=[small]", "--", *showing("small"), env=b
    )
    assert alone.finish().stdout == "2\n"

    job = cluster.submit_script("1:2", "show-small small; sleep 1000", requirements=["small"])
    job.await_workers(1)
    cluster.stop_scheduler()
    cluster.start_scheduler().add_node("b", env=b)
    wait_until(lambda: " small==" in log(job, 1), "the second rank has its requirements")
    assert "installed small==1" in log(job, 1)
    cluster.troupe("cancel", job.id)
    job.finish(1)


# The layer


def test_every_way_to_start_python_sees_a_pinned_version_and_not_the_bases(start, machine):
    show = "-c 'import heavy; print(heavy.VALUE)'"
    ways = [
        *(f"{python} {show}" for python in ("python", "python3", machine.base.python, "$TROUPE_PYTHON -I")),
        f"PYTHONPATH=. python {show}",
        "show-small heavy",
        "PYTHONPATH= show-tool heavy",
        f"{machine.base.bin}/show-tool heavy",
    ]
    machine.base.install("tool", "1", script=True)
    run = start(["sh", "-ec", "\n".join(ways)], requirements=["small", "heavy==2"]).finish()
    assert run.stdout.split() == ["2"] * len(ways)
    assert start(showing("heavy")).finish().stdout == "1\n"


@pytest.mark.parametrize("way", ["path", "shell", "script", "variable", "default"])
def test_the_base_is_the_python_that_the_command_would_use(start, machine, way):
    other = Base(machine.folder / "other base")
    other.install("heavy", "3", script=True)
    shell = ["sh", "-c", f"cd .; '{other.python}' -c 'import heavy; print(heavy.VALUE)'"]
    command, env = {
        "path": ([other.python, "-I", *showing("heavy")[1:]], {}),
        "shell": (shell, {}),
        "default": (
            shell,
            dict.fromkeys(["TROUPE_PYTHON", "TROUPE_DEFAULT_PYTHON"], str(machine.base.python)),
        ),
        "script": ([other.bin / "show-heavy", "heavy"], {}),
        "variable": (["show-small", "heavy"], {"TROUPE_PYTHON": str(other.python)}),
    }[way]
    run = start(command, requirements=["small"], env=env).finish()
    assert run.stdout == "3\n" and f"installed small==1, over {other.python}]" in run.stderr


def test_a_python_of_another_version_says_that_it_lacks_them(start, machine):
    script = "import sys; sys.implementation.cache_tag = 'other'; import site; site.main(); import small"
    run = start(["sh", "-c", f'{machine.base.python} -S -c "{script}"'], requirements=["small"]).finish(1)
    assert "runs without the job's requirements" in run.stderr and "No module named 'small'" in run.stderr


def test_the_command_starts_as_it_would_without_requirements(start, project):
    (project.folder / "mine").mkdir()
    (project.folder / "mine/sitecustomize.py").write_text("import small; small.VALUE = 'mine'")
    (script := project.folder / "no-hash-bang").write_text('echo "$@" $LC_CTYPE; grep SigIgn /proc/$$/status')
    script.chmod(0o755)
    env = {"PYTHONPATH": "mine", "LANG": "C", "LC_CTYPE": "C"}
    command = ["./no-hash-bang", "--", "-r", "--", ""]
    assert (
        start(command, requirements=["small"], env=env).finish().stdout
        == start(command, env=env).finish().stdout
    )
    assert start(showing("small"), requirements=["small"], env=env).finish().stdout == "mine\n"


# Files


def test_a_change_to_anything_that_they_name_is_installed(start, machine, project):
    folder = project.folder
    (folder / "lists").mkdir()
    (folder / "requirements.txt").write_text(
        "-r lists/more.txt\n-e ./own[extra]\nlone @ ./lone-1-py3-none-any.whl\n"
    )
    (folder / "lists/more.txt").write_text(
        "--constraint=../limits.txt\n--find-links 'my wheels'\nfound\nsmall\n"
    )
    changes = [
        ("1 1 1 2", lambda: (folder / "limits.txt").write_text("heavy==2")),
        ("new 1 1 2", lambda: make_source_tree(folder / "own", "new")),
        ("new new 1 2", lambda: make_wheel(folder, "lone", "1", value="new")),
        ("new new new 2", lambda: make_wheel(folder / "lists/my wheels", "found", "1", value="new")),
    ]
    (folder / "limits.txt").write_text("")
    make_source_tree(folder / "own")
    make_wheel(folder, "lone", "1")
    make_wheel(folder / "lists/my wheels", "found", "1")
    for expected, change in [("1 1 1 1", lambda: None), *changes]:
        change()
        run = start(showing("own", "lone", "found", "heavy"), "-r", "requirements.txt").finish()
        assert run.stdout == f"{expected}\n"


def test_a_changed_base_or_a_job_that_changes_the_layer_is_noticed(start, machine):
    start(["uv", "pip", "uninstall", "small"], requirements=["small"]).finish()
    assert "installed small==1," in start(showing("small"), requirements=["small"]).finish().stderr
    machine.base.install("small", "5")
    run = start(showing("small"), requirements=["small"]).finish()
    assert run.stdout == "5\n" and "installed no packages" in run.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_submit_uploads_what_a_file_from_windows_names(cluster, machine, project, encoding):
    """The file lies outside the job's folder, of which the job uploads nothing else."""
    wheel = make_wheel(project.folder / "wheels", "found", "1")
    make_source_tree(project.folder / "job")
    make_source_tree(project.folder / "job/own")
    for name, text in {
        "requirements.txt": "-r more.txt  # the rest\n\n# -r absent.txt\n./own ; python_version > '3'\n",
        "more.txt": f"-f ./wheels\nfound==1 \\\n    {hash_option(wheel)}\n",
    }.items():
        (project.folder / name).write_text(text, encoding, newline="\r\n")
    job = {"command": showing("found", "own"), "files": ["pyproject.toml"]}
    (project.folder / "job/job.yaml").write_text(json.dumps(job))

    cluster.add_node("a", env=machine.env())
    job = cluster.submit("--requirements", "requirements.txt", job="job/job.yaml").finish()
    assert "1 1\n" in log(job, 0) and not contents(job.out / "files")


def test_submit_refuses_a_relative_path_that_leaves_the_folder(cluster, project):
    make_source_tree(project.folder / "own")
    (project.folder / "job").mkdir()
    (project.folder / "job/job.yaml").write_text("command: [python]\nrequirements: [../own]")
    assert "../own lies outside the job's folder" in cluster.troupe("submit", "job/job.yaml", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--set=requirements=[--index-url=x]"], "options go in a requirements file"),
        (["--set=requirements=[six>=1,<2]"], "put quotes around a requirement that has a comma"),
        (['--set=requirements=["a\\n-r b"]'], "expected one requirement"),
        (["--set=requirements={pip: [a]}"], "expected a list of requirements, or the path"),
        (["--set=requirements=peft"], "no such file; packages go in a list"),
        (["-r", "."], "is not a regular file"),
        (["-r", "job.yaml", "-r", "x.npy"], "--requirements: takes one file"),
        (["--env", "NO_SUCH"], "--env: 'NO_SUCH' is not set here"),
        (["--env", "=secret"], "--env: expected NAME or NAME=VALUE"),
        (["--env", "RANK=secret"], "--env RANK: is set by troupe"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(project, flags, complaint):
    said = project.command("run", "-n", 1, *flags, "--", "true").finish(2).stderr
    assert complaint in said and "secret" not in said and not (project.folder / "runs").exists()


def test_a_model_or_a_program_that_already_runs_can_have_none(project):
    assert "requirements: is for a command" in project.refusal(requirements=["small"])
    (keywords := project.folder / "keywords").write_text("requirements: [small]")
    with keywords.open() as stdin:
        said = project.command("_host", "--name=own", stdin=stdin).finish(2).stderr
    assert "requirements: this program is already running" in said


# Failures


def test_a_requirement_that_cannot_be_met_fails_the_job_at_once_in_uvs_words(cluster, machine, start):
    for name in "ab":
        cluster.add_node(name, env=machine.env(name))
    flags = as_flags({"requirements": ["absent"], "recovery__max_restarts": 5})
    submit = cluster.troupe("submit", "-n", "1:2", "--wait", *flags, "--", "true", status=1)
    status = cluster.json("status", submit.stdout.strip())
    assert UNMET in submit.stderr and UNMET in status["error"]
    assert UNMET in cluster.troupe("wait", status["id"], status=1).stderr
    assert status["restarts"] == 0 and sum((machine.folder / name).exists() for name in "ab") == 1
    assert UNMET in start(["true"], requirements=["absent"]).finish(2).stderr
    assert machine.entries("a") == machine.entries("b") == []


def test_a_node_without_uv_says_so_and_the_job_moves(cluster, machine):
    lacking = Base(machine.folder / "lacking")
    (lacking.bin / "uv").unlink()
    cluster.add_node("a", 1, env=machine.env("a") | {"PATH": str(lacking.bin)})
    error = cluster.submit_command(1, showing("small"), requirements=["small"]).finish(1).status()["error"]
    assert f"on node a: requirements: uv is neither beside {lacking.python} nor on the PATH" in error

    cluster.troupe("clear", "a")
    cluster.add_node("b", 2, env=machine.env("b"))
    job = cluster.submit_command(1, showing("small"), requirements=["small"]).finish()
    assert "uv is neither" in log(job, 0) and "installed small==1" in log(job, 0)


def test_a_build_that_is_cancelled_leaves_no_process_and_is_not_reused(cluster, machine, project):
    make_source_tree(project.folder / "own")
    node = cluster.add_node("a", env=machine.env())
    idle = set(node.processes())
    job = [1, showing("own"), f"--env=GATE={machine.gate}", "--set=requirements=[./own]"]
    first = cluster.submit_command(*job, recovery__stop_timeout="1h")
    wait_until(machine.builds, "the build begins")
    assert [worker["state"] for worker in first.status()["workers"]] == ["starting"]
    cluster.troupe("cancel", first.id)
    assert first.finish(1).status()["state"] == "cancelled" and set(node.processes()) == idle

    [unfinished] = machine.entries()
    second = cluster.submit_command(*job)
    wait_until(lambda: len(machine.builds()) == 2, "it begins again")
    node.process.send_signal(signal.SIGUSR2)  # which is for commands, and would end an installer
    second.status()
    machine.gate.touch()
    assert "installed own==1" in log(second.finish(), 0)
    assert not unfinished.exists()


def test_training_goes_on_if_only_a_new_node_cannot_meet_them(cluster, machine, program):
    cluster.add_node("a", env=machine.env("a"))
    program.hold("step2")
    job = cluster.submit_command("1:2", program.command(), requirements=["small"])
    program.await_at("step2", 0)
    cluster.add_node("b", env=machine.env("b") | {"UV_FIND_LINKS": str(machine.base.folder / "wheels")})
    job.await_avoiding("b")
    program.release("step2")
    assert job.finish().column("step") == STEPS and "you require small" in log(job, 1)


def test_a_program_cannot_ask_for_them_in_its_keywords(program):
    run = program.run(1, command=program.command(requirements=["small"])).finish(2)
    assert "requirements: a program cannot change this once its job has started" in run.stderr


def test_a_build_that_hangs_runs_out_of_time(start, machine, project):
    make_source_tree(project.folder / "own")
    env = {"GATE": str(machine.gate), "TROUPE_REQUIREMENTS_TIMEOUT": 0.3, "UV_NO_BUILD_ISOLATION": 1}
    run = start(["true"], requirements=["./own"], env=env, recovery__stop_timeout="1s").finish(2)
    assert "not installed within 0.3 s; TROUPE_REQUIREMENTS_TIMEOUT" in run.stderr


def test_the_cache_evicts_the_oldest_but_none_that_is_in_use(start, machine, project):
    waiting = start(["sh", "-c", f"echo; {until_exists('go')}; show-small small"], requirements=["small"])
    wait_until(lambda: waiting.stdout, "the first job runs")
    [in_use] = machine.entries()
    start(["true"], requirements=["heavy==2"]).finish()
    [idle] = set(machine.entries()) - {in_use}

    start(["true"], "--env=TROUPE_REQUIREMENTS_CACHE_GIB=1e-9", requirements=["heavy"]).finish()
    assert in_use.exists() and not idle.exists() and len(machine.entries()) == 2
    (project.folder / "go").touch()
    assert waiting.finish().stdout == "\n1\n"


# --env


def test_env_passes_a_value_byte_for_byte_and_shows_it_nowhere(cluster, project):
    value = os.fsdecode(b"s3cret ${HOME} $${x} $TOKEN 'a': \"b\"\n\xff=")
    cluster.add_node("a", env={"TOKEN": "the node's", "EMPTY": "the node's"})
    flags = [
        "--env",
        "TOKEN",
        "--env=EMPTY=",
        *as_flags({"env": {"TOKEN": "the job's", "URL": "<${TOKEN}>"}}),
    ]
    script = 'printf %s "$TOKEN|$EMPTY|$URL" > seen'
    submit = cluster.troupe(
        "submit", "-n", 1, "--wait", *flags, "--", "sh", "-c", script, env={"TOKEN": value}
    )
    out = cluster.state / "jobs" / submit.stdout.strip()
    assert (out / "files/seen").read_bytes() == os.fsencode(f"{value}||<{value}>")

    assert [path.name for path in out.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()] == [
        "seen"
    ]
    for words in ["status", out.name, "--json"], ["jobs", "--json"], ["check", "job.yaml", "--env=TOKEN"]:
        assert "s3cret" not in cluster.troupe(*words, env={"TOKEN": value}).stdout


def test_uvs_words_do_not_show_a_value_of_env(start, project):
    (project.folder / "requirements.txt").write_text("own @ http://127.0.0.1:1/${KEY}/own-1-py3-none-any.whl")
    said = start(["true"], "-r", "requirements.txt", "--env=KEY=s3cret").finish(2).stderr
    assert "127.0.0.1:1/${KEY}/own-1" in said and "s3cret" not in said


def test_env_reaches_uv(start, machine):
    make_wheel(other := machine.folder / "other", "small", "7")
    run = start(
        showing("small"), f"--env=UV_FIND_LINKS={other}", "--env=UV_SYSTEM_PYTHON=1", requirements=["small"]
    )
    assert run.finish().stdout == "7\n" and not list(machine.base.folder.rglob("small*"))
