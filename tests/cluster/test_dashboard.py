"""The dashboard, /metrics and --trace."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import sys
from urllib.parse import urlsplit

import pytest
import yaml
from clusters import Cluster
from harness import PATIENCE, SANITIZED, wait_until
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

MARKUP = '<img src=x onerror="document.title=1"></pre>\\'
ROUTES = ["/", "/metrics", "/api/cluster", "/api/jobs/1", "/api/jobs/1/logs/0", "/nowhere"]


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

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.fixture
def scheduler_flags():
    return ["--dashboard", "127.0.0.1:0"]


@pytest.fixture
def site(cluster):
    return Site(cluster.scheduler)


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    if not chromium or SANITIZED:
        pytest.skip("it needs Chromium, and gains nothing from a sanitizer")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=chromium, args=[only_loopback]).new_page()
        expect.set_options(timeout=PATIENCE * 1000)
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        yield page
        assert problems == []


def test_every_route_needs_the_token_and_only_reads(cluster, site):
    secret = yaml.safe_load(cluster.file.read_text())["token"]
    cluster.submit()
    for path in ROUTES:
        assert site.ask(path)[0] == site.ask(path, secret)[0] == (404 if path == "/nowhere" else 200)
        for wrong in (None, "0" * 40, site.token[:-1], secret + "0"):
            assert site.ask(path, wrong)[0] == site.ask(f"{path}?token={wrong or ''}", None)[0] == 401
        assert site.ask(path, None, "DELETE")[0] == 401 and site.ask(path, method="POST")[0] == 405
    assert site.ask("/api/jobs/2") == (404, "there is no job 2\n")
    assert site.ask("/api/jobs/1/logs/../../../cluster.yaml")[0] == 404

    assert secret not in cluster.scheduler.stderr
    forged = cluster.project.folder / "forged.yaml"
    forged.write_text(cluster.file.read_text().replace(secret, site.token.ljust(len(secret), "0")))
    cluster.troupe("jobs", "--cluster", forged, status=1)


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
    expect(page.locator("#loss .regroup")).to_have_count(len(job.events("membership")) - 1)
    expect(page.locator("#marks")).to_contain_text("SIGKILL")
    assert len(page.locator("#loss .training").get_attribute("points").split()) == 8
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
    spans = site.json("/api/jobs/1")["spans"]
    assert site.json("/api/jobs/1")["rate"] == 0  # those steps are long past
    assert 500 <= len(spans) <= 1000 and spans[-1]["step"] == 10**6
    assert max(span["most"] for span in spans) == 100 and spans[-1]["rate"] == pytest.approx(1600, rel=1e-3)


def test_run_serves_it_until_the_job_ends(project, faults):
    faults.hold(3)
    run = project.start("--dashboard=localhost:0", options=faults.options)
    faults.await_held(run, 3)
    site = Site(run)
    assert [span["loss"] for span in site.json("/api/jobs/1")["spans"]] == pytest.approx(
        run.column("loss"), rel=1e-5
    )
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
