"""The dashboard, /metrics and --trace. test_dashboard_pages.py has the charts and the comparison."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import sys
from urllib.parse import urlencode, urlsplit

import pytest
import yaml
from clusters import Cluster
from harness import PATIENCE, SANITIZED, probe, wait_until
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

MARKUP = '<img src=x onerror="document.title=1"></pre>\\'
JOB_ROUTES = ["/api/jobs/{}", "/api/jobs/{}/logs/0", "/api/differences?job=1&job={}"]
ROUTES = ["/", "/metrics", "/api/cluster", *(route.format(1) for route in JOB_ROUTES), "/nowhere"]
ODD_NAME = f'{MARKUP}/é 損失 &+%#?\n", "value": 1'


class Site:
    def __init__(self, run):
        self.link = wait_until(lambda: re.search(r"dashboard is at (\S+)\n", run.stderr), "it prints a link")[
            1
        ]
        self.parts = urlsplit(self.link)
        self.token = self.parts.query.removeprefix("token=")

    def ask(self, path, token="its own", method="GET"):
        token = self.token if token == "its own" else token
        connection = http.client.HTTPConnection(self.parts.netloc, timeout=PATIENCE)
        connection.request(method, path, headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")

    def json(self, path):
        return json.loads(self.ask(path)[1])

    def job(self, id, *names):
        """Once all its events are read, with those series by name."""
        path = f"/api/jobs/{id}?{urlencode({'series': names}, doseq=True)}"
        view = wait_until(lambda: not (found := self.json(path))["is_loading"] and found, "it is read")
        return view | {"series": {series["name"]: series for series in view["series"]}}

    def points(self, id, name):
        """Each is [step, mean, least, most]."""
        return self.job(id, name)["series"][name]["points"]

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def metric(step, name, value):
    return {"event": "metric", "step": step, "name": name, "value": value}


def append_events(job, events):
    with (job.out / "events.jsonl").open("a") as file:
        file.writelines(json.dumps(event, ensure_ascii=False) + "\n" for event in events)


@pytest.fixture
def scheduler_flags():
    return ["--dashboard", "127.0.0.1:0"]


@pytest.fixture
def site(cluster):
    return Site(cluster.scheduler)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium or SANITIZED:
        pytest.skip("it needs Chromium, and gains nothing from a sanitizer")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        expect.set_options(timeout=PATIENCE * 1000)
        yield playwright.chromium.launch(executable_path=chromium, args=[only_loopback])


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.problems = []
    page.on("pageerror", lambda error: page.problems.append(error))
    page.on("console", lambda message: page.problems.append(message.text))
    yield page
    page.close()
    assert page.problems == []


def test_every_route_needs_the_token_and_only_reads(cluster, site):
    secret = yaml.safe_load(cluster.file.read_text())["token"]
    cluster.submit()
    for path in ROUTES:
        assert site.ask(path)[0] == site.ask(path, secret)[0] == (404 if path == "/nowhere" else 200)
        for wrong in (None, "0" * 40, site.token[:-1], secret + "0"):
            with_token = f"{path}{'&' if '?' in path else '?'}token={wrong or ''}"
            assert site.ask(path, wrong)[0] == site.ask(with_token, None)[0] == 401
        assert site.ask(path, None, "DELETE")[0] == 401 and site.ask(path, method="POST")[0] == 405
    assert site.ask("/api/jobs/1/logs/../../../cluster.yaml")[0] == 404

    assert secret not in cluster.scheduler.stderr
    forged = cluster.project.folder / "forged.yaml"
    forged.write_text(cluster.file.read_text().replace(secret, site.token.ljust(len(secret), "0")))
    cluster.troupe("jobs", "--cluster", forged, status=1)


def test_a_folder_is_read_only_if_the_scheduler_shows_its_job(cluster, site):
    job = cluster.submit()
    (job.out / "logs/rank-0.log").write_text("a line\n")
    assert site.ask("/api/jobs/1/logs/0") == (200, "a line\n")
    for unknown in "02":
        shutil.copytree(job.out, job.out.with_name(unknown))
        for route in JOB_ROUTES:
            assert site.ask(route.format(unknown)) == (404, f"there is no job {unknown}\n")


def test_every_number_that_a_job_logs_is_a_series(cluster, site):
    cluster.add_node("a", 2)
    logger = probe(hook="on_train_batch_end", action="log")
    job = cluster.submit(callbacks=[logger], trainer__precision="fp16").finish()
    fields = dict.fromkeys(["loss", "lr", "grad_norm", "loss_scale", "world_size"], "step")
    fields |= dict.fromkeys(["val_loss", "val_accuracy"], "validation")
    logged = {
        name: list(zip(job.column("step", kind), job.column(name, kind), strict=True))
        for name, kind in fields.items()
    }
    logged |= {f"metric:{name}": job.metric(name) for name in ("rank", "loss", 'only "last"')}

    assert sorted(site.job(1)["names"]) == sorted([*logged, "samples_per_second"])
    assert list(site.job(1, "lr", "no such metric")["series"]) == ["lr"]
    for name, series in site.job(1, *logged)["series"].items():
        steps, values = zip(*logged.pop(name), strict=True)
        assert [point[0] for point in series["points"]] == list(steps)
        assert [point[1] for point in series["points"]] == pytest.approx(values, rel=1e-8)
        assert series["latest"] == pytest.approx(values[-1], rel=1e-8)
    assert logged == {}


def test_series_follow_rollbacks_and_are_bounded(cluster, site):
    job, name = cluster.submit(), f"metric:{ODD_NAME}"
    values = [(1, 1), (1, 3), (2, None), (3, 5), (4, 6)]
    append_events(job, [metric(step, ODD_NAME, value) for step, value in values])
    append_events(job, [{"event": "validation", "step": 3, "val_loss": 1}])
    kept = [[1, 2, 1, 3], [2, None, None, None]]
    assert site.points(1, name) == [*kept, [3, 5, 5, 5], [4, 6, 6, 6]] and "val_loss" in site.job(1)["names"]
    append_events(job, [{"event": "rollback", "step": 2}, metric(3, ODD_NAME, 7)])
    assert site.points(1, name) == [*kept, [3, 7, 7, 7]] and site.job(1)["names"] == [name]

    append_events(job, [metric(3, f"tensor {i}", i) for i in range(999)])
    assert not site.job(1)["has_left_out"]
    names = ["tensor 0", "tensor 998", "one too many"]
    append_events(job, [metric(step, each, step) for step in range(4, 3001) for each in names])
    view = site.job(1, *(f"metric:{each}" for each in names))
    assert view["has_left_out"] and len(view["names"]) == 1000
    early, late = (series["points"] for series in view["series"].values())
    assert 500 <= len(early) <= 1000 and 125 <= len(late) <= 250
    assert early[-2] == [2999, 2997.5, 2996, 2999] and late[-1] == [3000, 2996, 2992, 3000]
    append_events(job, [{"event": "rollback", "step": 2997}])
    assert site.points(1, "metric:tensor 0")[-1][0] == 2997
    assert site.ask("/api/jobs/1?" + "&".join(["series=lr"] * 17)) == (
        400,
        "ask for up to 16 series at once\n",
    )

    append_events(cluster.submit(), [metric(1, "n" * length, 1) for length in (256, 257)])
    assert site.job(2)["names"] == ["metric:" + "n" * 256] and site.job(2)["has_left_out"]


def test_differences_tell_of_env_but_not_its_values(cluster, site):
    cluster.submit(env={"KEY": "secret-1", "SAME": "secret"}, callbacks=[probe(step=1)])
    cluster.submit(env={"KEY": "secret-2", "SAME": "secret"}, callbacks=[probe(step=2)], name=MARKUP)
    cluster.submit(env={"KEY": "secret-1", "SAME": "secret", "MORE": "secret"}, model__sizes=[4, 3])
    (cluster.submit().out / "job.yaml").write_text("env: {KEY: *secret}")

    status, text = site.ask("/api/differences?job=1&job=2&job=3&job=4")
    assert status == 200 and "secret" not in text
    assert json.loads(text)["is_read"] == [True, True, True, False]
    assert {row["key"]: row["values"][:3] for row in json.loads(text)["keys"]} == {
        "callbacks.0.plugin": [probe()["plugin"], probe()["plugin"], None],
        "callbacks.0.step": ["1", "2", None],
        "env.KEY": [0, 1, 0],
        "env.MORE": [None, None, 2],
        "model.sizes": ["[4, 9, 3]", "[4, 9, 3]", "[4, 3]"],
        "name": ["small", MARKUP, "small"],
    }
    assert site.ask("/api/differences?" + "&".join(["job=1"] * 11)) == (
        400,
        "compare up to 10 jobs at once\n",
    )
    assert site.ask("/api/differences?job=../1")[0] == 400


def test_metrics_follow_a_job(cluster, site):
    cluster.add_node('a "node"', 2)
    cluster.faults.hold(6)
    job = cluster.submit(name=MARKUP, recovery__timeout="5s")
    cluster.submit(workers=3)
    cluster.faults.await_held(job, 6)

    key = ("troupe_worker_phase_seconds_total", "1", "1", "forward")
    metrics = wait_until(lambda: (found := site.metrics()).get(key) and found, "a heartbeat has the phases")
    assert all(name.startswith("troupe_") for name, *_ in metrics)
    assert metrics["troupe_jobs", "running"] == metrics["troupe_jobs", "queued"] == 1
    assert (metrics["troupe_node_cpus", 'a "node"'], metrics["troupe_node_free_cpus", 'a "node"']) == (2, 0)
    assert metrics["troupe_job_step", "1", MARKUP] == 5
    assert metrics["troupe_job_loss", "1", MARKUP] == job.column("loss")[-1]


def test_the_page_shows_jobs_regroups_and_logs_as_text(cluster, site, page):
    cluster.add_nodes("ab")
    cluster.faults.hold(6)
    job = cluster.submit(name=MARKUP, workers={"min": 1, "max": 2})
    os.kill(cluster.faults.await_held(job, 6)[1], signal.SIGKILL)
    cluster.faults.release(6)
    job.finish()
    cluster.submit_script(1, f"printf %s '{MARKUP}'").finish()
    cluster.submit(workers=3)

    page.goto(site.link)
    expect(page.locator("#nodes")).to_contain_text("0 of 1 CPU")
    expect(page.locator("#why")).to_have_text(cluster.json("status", 3)["reason"])
    page.click("a[href='#2']")
    expect(page.locator("#log")).to_have_text(MARKUP)
    page.click("a[href='#1']")
    expect(page.locator("#title")).to_contain_text(MARKUP)
    loss = page.get_by_role("img", name="loss by step", exact=True)
    expect(loss.locator(".regroup")).to_have_count(len(job.events("membership")) - 1)
    expect(page.locator("#marks")).to_contain_text("SIGKILL")
    assert len(loss.locator("polyline").first.get_attribute("points").split()) == 8
    assert page.locator("img").count() == 0 and page.title() == "troupe"


def test_a_million_steps_make_a_small_page_and_a_straggler_stands_out(cluster, site, page):
    cluster.add_node("a", 3)
    job = cluster.submit(workers=3).finish()
    with (job.out / "events.jsonl").open("a") as events:
        line = '{"event": "step", "time": %f, "step": %d, "epoch": 0, "loss": %d.0, "samples": 16}\n'
        events.writelines(
            line % (1e9 + step / 100, step, 1 + 99 * (step == 777777)) for step in range(9, 10**6 + 1)
        )
        for rank, work in enumerate((1, 3, 1.1)):
            phases = [
                {"name": name, "seconds": 0} for name in "data backward update callbacks vote gather".split()
            ]
            phases += [{"name": "forward", "seconds": work}, {"name": "reduce", "seconds": 3 - work}]
            print(json.dumps({"event": "profile", "rank": rank, "steps": 100, "phases": phases}), file=events)

    page.goto(site.link)
    expect(page.locator("#workers tr:has(.straggler) td:first-child")).to_have_text(["1"])
    points = site.points(1, "loss")
    assert site.job(1)["rate"] == 0  # those steps are long past
    assert 500 <= len(points) <= 1000 and points[-1][0] == 10**6
    assert max(most for *_, most in points) == 100
    assert site.points(1, "samples_per_second")[-1][1] == pytest.approx(1600, rel=1e-3)


def test_run_serves_it_until_the_job_ends(project, faults):
    faults.hold(3)
    run = project.start("--dashboard=localhost:0", options=faults.options)
    faults.await_held(run, 3)
    site = Site(run)
    assert [point[1] for point in site.points(1, "loss")] == pytest.approx(run.column("loss"), rel=1e-5)
    assert site.ask("/", None)[0] == 401
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", site.parts.port))

    taken = project.start(f"--dashboard={site.parts.netloc}").finish(1)
    assert "--dashboard" in taken.stderr and "in use" in taken.stderr and not taken.out.exists()
    faults.release(3)
    run.finish()


CLIENT = """
import http.client, socket, ssl, sys, yaml
secrets = yaml.safe_load(open(sys.argv[1]))
plain = socket.create_connection(("10.77.0.2", 8443))
tls = ssl.create_default_context(cadata=secrets["certificate"]).wrap_socket(plain, server_hostname="troupe")
tls.sendall(f"GET /metrics HTTP/1.0\\r\\nAuthorization: Bearer {secrets['token']}\\r\\n\\r\\n".encode())
print(tls.recv(15).decode())
try:
    connection = http.client.HTTPConnection("10.77.0.2", 8443)
    connection.request("GET", "/")
    connection.getresponse()
except (OSError, http.client.HTTPException):
    print("no plain text")
"""


def test_off_loopback_it_speaks_only_tls(project, network):
    cluster = Cluster(project)
    cluster.prefix = network.add_host("head")
    cluster.start_scheduler("--dashboard", "10.77.0.2:8443")
    assert Site(cluster.scheduler).link.startswith("https://10.77.0.2:8443/")
    client = project.command("-c", CLIENT, cluster.file, program=[*cluster.prefix, sys.executable])
    assert client.finish().stdout == "HTTP/1.0 200 OK\nno plain text\n"
    cluster.shut_down()


def assert_whole_trace(path, steps):
    spans = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    for rank in (0, 1):
        own = [span for span in spans if span["args"]["rank"] == rank]
        for phase in ("forward", "backward", "vote", "update"):
            assert [span["args"]["step"] for span in own if span["name"] == phase] == list(
                range(1, steps + 1)
            )
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in zip(own, own[1:], strict=False))
    assert len({span["pid"] for span in spans}) == 2


def test_a_trace_has_every_workers_phases(project, cluster):
    project.train("--trace", "traces/here.json")
    assert_whole_trace(project.folder / "traces/here.json", 8)
    assert "--trace: job.yaml/x" in project.refusal("--trace", "job.yaml/x")
    assert "only an earlier trace is overwritten" in project.refusal("--trace", "job.yaml")
    project.train("--trace", "traces/here.json")

    cluster.add_nodes("ab")
    cluster.submit("--trace", "there.json")
    assert_whole_trace(project.folder / "there.json", 8)
