"""However a program ends, what it was writing replaces nothing, and what it had finished is not doubted."""

import ast
import sys

import pytest
from harness import contents, until_exists, wait_until

# Its first attempt writes `model` whole, waits for the gate, and then does what a test adds.
PROGRAM = """
import os, signal, subprocess, sys, threading, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0" or "IS_SECOND" in os.environ:
    sys.exit(print("found", {name: os.path.getsize(name) for name in sorted(os.listdir())}))

def write(name, size):
    with open(name, "wb") as file:
        file.write(bytes(size))

def ready():
    print("ready")
    time.sleep(600)

def save_slowly(name):
    with open(name, "wb", buffering=0) as file:
        file.write(bytes(100))
        print("ready")
        for _ in range(60_000):
            file.write(bytes(1))
            time.sleep(0.01)

write("model", 1_000_000)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""


def found_after(cluster, ending, is_stopped=True):
    """The sizes of the files that the next attempt finds."""
    first, gate = cluster.add_machine("a"), cluster.home / "gate"
    command = [sys.executable, "-c", PROGRAM + ending, gate]
    job = cluster.submit_command(1, command, files=["y.npy"], recovery__max_restarts=1)
    job.await_file("model")
    gate.touch()
    if is_stopped:
        job.await_log("ready")
        first.process.terminate()
        first.finish()
        cluster.add_machine("b", env={"IS_SECOND": "1"})
    found = ast.literal_eval(job.finish().log(0).split("found")[1].strip())
    del found["y.npy"]
    return found


HANDLERS = {
    "exits with 0": "sys.exit(0)",
    "tidies up first": "(time.sleep(0.3), write('stopped', 0), os.remove('stopped'), sys.exit(143))",
}


@pytest.mark.parametrize("handler", HANDLERS.values(), ids=HANDLERS)
def test_a_save_that_a_handler_breaks_off_replaces_nothing(cluster, handler):
    saving = "threading.Thread(target=save_slowly, args=['model'], daemon=True).start(); time.sleep(600)"
    found = found_after(cluster, f"signal.signal(signal.SIGTERM, lambda *_: {handler})\n{saving}")
    assert found == {"model": 1_000_000}


FAILURES = {
    "an error": "with open('model', 'wb') as file:\n  file.write(bytes(5000)); 1 / 0",
    "a killed helper": "subprocess.run('exec >model; echo a; kill -9 $$', shell=True); sys.exit(1)",
}


@pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)
def test_a_save_that_fails_replaces_nothing(cluster, failure):
    assert found_after(cluster, failure, is_stopped=False) == {"model": 1_000_000}


def test_a_smaller_file_that_is_renamed_into_place_is_whole(cluster):
    found = found_after(cluster, "write('draft', 10); os.rename('draft', 'model'); ready()")
    assert found == {"model": 10}


def test_a_slightly_shorter_save_that_others_follow_is_whole_though_the_program_then_fails(cluster):
    saves = "write('model', 995_000); write('epoch', 1); 1 / 0"
    assert found_after(cluster, saves, is_stopped=False) == {"epoch": 1, "model": 995_000}


def test_a_smaller_file_that_a_handler_saves_is_whole(cluster):
    handler = "lambda *_: (write('model', 10), sys.exit(0))"
    assert found_after(cluster, f"signal.signal(signal.SIGTERM, {handler}); ready()") == {"model": 10}


def test_a_file_stays_until_its_successor_is_whole(cluster):
    handler = "lambda *_: (os.remove('model'), os._exit(143))"
    saving = "file = open('model-2', 'wb', buffering=0); file.write(bytes(100)); ready()"
    assert found_after(cluster, f"signal.signal(signal.SIGTERM, {handler}); {saving}") == {"model": 1_000_000}


def test_a_log_that_was_opened_for_writing_is_found_again(cluster):
    first, gate = cluster.add_machine("a"), cluster.home / "gate"
    writes = (
        f"exec 3>metrics.csv; echo 1 >&3; touch one; {until_exists(gate)}; touch two; echo ready; sleep 600"
    )
    script = f'if [ "$IS_SECOND" ]; then echo 2 >>metrics.csv; else {writes}; fi'
    job = cluster.submit_script(1, script, recovery__max_restarts=1)
    job.await_file("one")
    gate.touch()
    job.await_log("ready")
    first.process.terminate()
    first.finish()
    cluster.add_machine("b", env={"IS_SECOND": "1"})
    assert contents(job.finish().out / "files") == {"metrics.csv": "1\n2\n", "one": "", "two": ""}


def test_a_marker_never_arrives_before_the_file_that_it_names(cluster):
    cluster.add_machine("a")
    saves = "(head -c 100000 /dev/zero; sleep 0.4) | cat >ckpt-$i; echo $i >latest.new; mv latest.new latest"
    job = cluster.submit_script(1, f"for i in 1 2 3 4 5 6; do {saves}; sleep 0.3; done")
    job.await_file("latest")

    def has_the_last():
        latest = (job.out / "files/latest").read_text().strip()
        assert (job.out / f"files/ckpt-{latest}").stat().st_size == 100_000
        return latest == "6"

    wait_until(has_the_last, "the last one has arrived")
    job.finish()


def test_files_that_keep_changing_their_sizes_hold_back_no_marker(cluster):
    cluster.add_machine("a")
    samples = "for n in $(seq 24); do head -c $(shuf -n1 -i 10000-99999) /dev/zero >sample-$n; done"
    marks = "echo $i >latest.new; mv latest.new latest"
    job = cluster.submit_script(1, f"while i=$((i + 1)); do {samples}; {marks}; sleep 0.7; done")
    job.await_file("latest")
    wait_until(lambda: int((job.out / "files/latest").read_text()) > 4, "a later marker has arrived")
    cluster.troupe("cancel", job.id)
    job.finish(1)


def test_the_newest_unfinished_copy_gets_the_name(cluster):
    cluster.add_machine("a")
    writes = "exec 3>scores.bin; printf $WORLD_SIZE >&3; echo ready; sleep 600"
    job = cluster.submit_script("1:2", f"[ $RANK = 0 ] || exec sleep 600; {writes}")
    job.await_log("ready")
    cluster.add_machine("b")
    wait_until(lambda: job.log(0).count("ready") == 2, "it has grown")
    cluster.troupe("cancel", job.id)
    assert contents(job.finish(1).out / "files") == {"scores.bin": "2"}
    assert contents(job.out / "files-by-node") == {"a/scores.bin": "1"}
