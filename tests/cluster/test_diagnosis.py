"""What shows what has happened: the first failure, a command's attempts, merged logs and lost nodes."""

import datetime
import re
import sys
import time

import test_dashboard
from harness import until_exists, wait_until
from playwright.sync_api import expect
from test_dashboard import MARKUP

browser, page = test_dashboard.browser, test_dashboard.page
scheduler_flags, site = test_dashboard.scheduler_flags, test_dashboard.site

# Rank 1 raises, and is slow to exit. Rank 0 loses it as a peer, and is the first to be seen to fail.
CRASH = """
import atexit, os, pathlib, sys, time
theirs = pathlib.Path(sys.argv[1])
if os.environ["RANK"] == "1":
    atexit.register(time.sleep, 600)
    raise ValueError(sys.argv[2])
while not (theirs.exists() and sys.argv[2] in theirs.read_text()):
    time.sleep(0.01)
raise RuntimeError("Connection closed by peer")
"""


def crash(cluster):
    cluster.add_nodes("ab")
    (cluster.project.folder / "train.py").write_text(CRASH)
    log = cluster.state / "jobs/1/logs/rank-1.err"
    return cluster.submit_command(2, [sys.executable, "train.py", log, MARKUP]).finish(1)


def move_and_resize(cluster):
    """A command fails once, is drained to node b, and grows onto node c."""
    cluster.add_node("a")
    once = cluster.home / "once"
    script = f"mkdir {once} && echo no luck >&2 && exit 7; echo up $WORLD_SIZE; exec sleep 600"
    job = cluster.submit_script("1:2", script, recovery__max_restarts=1)
    job.await_log("up 1")
    cluster.troupe("scale", job.id, 1)
    cluster.add_node("b")
    cluster.troupe("drain", "a")
    wait_until(lambda: job.events("move"), "it has moved")
    cluster.add_node("c")
    cluster.troupe("scale", job.id, 2)
    job.await_log("up 2")
    return job


def test_status_leads_with_the_rank_that_failed_first(cluster):
    job = crash(cluster)
    lines = cluster.troupe("status", "train").stdout.splitlines()
    assert re.fullmatch(
        rf"rank 1 failed first, on node b at [\d :-]+: ValueError: {re.escape(MARKUP)}", lines[1]
    )
    assert lines[2] == "  | Traceback (most recent call last):" and 'train.py", line 6' in lines[3]
    for words in ["jobs"], ["wait", job.id]:
        run = cluster.troupe(*words, status=int("wait" in words))
        assert "ValueError" in run.stdout + run.stderr


def test_a_traceback_that_a_rank_went_on_from_is_not_the_cause(cluster):
    cluster.add_node("a", 2)
    log = cluster.state / "jobs/1/logs/rank-0.err"
    script = f"""[ $RANK = 0 ] && {{ {sys.executable} -c 'import optional'; exec sleep 600; }}
        until grep -qs optional.$ {log}; do sleep 0.01; done; printf early; echo the cause >&2; exit 1"""
    job = cluster.submit_script(2, script).finish(1)
    assert [job.status()["failure"][key] for key in ("rank", "summary")] == [1, "the cause"]
    assert "exited with status 1" in cluster.troupe("logs", job.id, "--rank", 1, "--tail", 1).stdout


def test_the_page_leads_with_it_too(cluster, site, page):
    crash(cluster)
    page.goto(site.link)
    expect(page.locator("#failure p")).to_have_text(
        re.compile("^Rank 1 failed first, on node b at .*ValueError")
    )
    expect(page.locator("#failure pre")).to_contain_text(f"ValueError: {MARKUP}")
    expect(page.locator("#jobs")).to_contain_text("admin · ValueError")
    expect(page.locator("#command")).to_contain_text("train.py")
    assert page.locator("img").count() == 0

    cluster.rerun(1, workers=3)
    page.click("a[href='#2']")
    expect(page.locator("#origin")).to_contain_text("as a rerun of job 1")
    expect(page.locator("#failure")).to_be_empty()


def test_restarts_moves_and_resizes_are_events_and_are_counted(cluster, site):
    job = move_and_resize(cluster)
    events = [(each["event"], each["world_size"], each["nodes"]) for each in job.events()]
    assert events == [("restart", 1, ["a"]), ("move", 1, ["b"]), ("resize", 2, ["b", "c"])]
    assert "status 7" in job.last("restart")["reason"] and "drained" in job.last("move")["reason"]
    for count in "restarts", "moves", "resizes":
        assert site.metrics()[f"troupe_job_{count}_total", "1", "sh"] == 1

    cluster.kill_scheduler()
    cluster.start_scheduler()
    said = cluster.troupe("status", job.id).stdout
    assert "restarts 1, moves 1, resizes 1\n" in said and "failed first" not in said
    assert re.search(r"rank 0 had the latest failure, on node a .*: no luck\n", said)


def test_the_page_shows_them_and_a_node_that_is_down(cluster, site, page):
    move_and_resize(cluster)
    cluster.nodes["a"].kill_all()
    page.goto(site.link)
    expect(page.locator("#marks td:last-child")).to_have_text(
        [re.compile(start) for start in ("^resize, with 2 workers on b, c", "^move, ", "^restart, ")]
    )
    expect(page.locator("#figures")).to_contain_text("Restarts1Moves1Resizes1")
    page.click("#survived summary")
    expect(page.locator("#survived pre")).to_have_text(re.compile("^no luck"))
    expect(page.locator("#nodes > div:has(.down)")).to_have_text(
        re.compile("^adownsince .*: its agent went away$")
    )
    expect(page.locator("#summary")).to_contain_text("2 nodes, 1 more down")


def test_a_lost_node_is_listed_until_it_returns_or_is_removed(cluster, site):
    cluster.add_nodes("abc")
    began = time.time()
    for name in "ab":
        cluster.nodes[name].kill_all()
    wait_until(lambda: site.metrics()["troupe_nodes", "down"] == 2, "both are down")
    lost = cluster.node_info("a")
    assert began - 10 < lost["down_since"] < time.time() and lost["free_cpus"] == 0
    assert site.metrics()["troupe_node_up", "a"] == 0 and site.metrics()["troupe_node_up", "c"] == 1
    assert site.metrics()["troupe_node_down_since_seconds", "a", "its agent went away"] == lost["down_since"]

    cluster.kill_scheduler()
    cluster.start_scheduler()
    assert cluster.node_info("a") == lost
    assert re.search(r"node a: down since [\d :-]+: its agent went away\n", cluster.troupe("nodes").stdout)
    assert "is not down" in cluster.troupe("remove-node", "c", status=1).stderr
    cluster.troupe("remove-node", "a")
    cluster.add_node("b")
    assert {node["name"]: "down_since" in node for node in cluster.json("nodes")} == {"b": False, "c": False}


def test_logs_are_merged_in_the_order_of_time(cluster):
    cluster.add_nodes("ab")
    logs, go = cluster.state / "jobs/1/logs", cluster.home / "go"
    script = f"""for i in 1 2 3 4 5 6 7; do
        [ $i = 7 ] && {until_exists(go)}
        [ $((i % 2)) = $RANK ] && echo line $i >&$((1 + i / 2 % 2))
        until grep -qr "line $i" {logs}; do sleep 0.01; done
    done"""
    began = datetime.datetime.now() - datetime.timedelta(milliseconds=1)
    job = cluster.submit_script(2, script)
    lines = [f"[rank {i % 2}] line {i}\n" for i in range(1, 8)]
    wait_until(lambda: cluster.troupe("logs", job.id).stdout == "".join(lines[:6]), "six lines have come")
    following = cluster.start("logs", job.id, "--follow", "--tail", 2)
    wait_until(lambda: following.stdout == "".join(lines[4:6]), "the tail is shown")
    go.touch()
    assert following.finish().stdout == "".join(lines[4:])

    assert cluster.troupe("logs", job.id, "--tail", 3).stdout == "".join(lines[4:])
    assert cluster.troupe("logs", job.id, "--tail", 2, "--rank", 0).stdout == "line 4\nline 6\n"
    stamped = cluster.troupe("logs", job.id, "--timestamps").stdout.splitlines(keepends=True)
    times = [datetime.datetime.fromisoformat(line[:23]) for line in stamped]
    assert [line[24:] for line in stamped] == lines
    assert began <= times[0] and times == sorted(times) and times[-1] <= datetime.datetime.now()
