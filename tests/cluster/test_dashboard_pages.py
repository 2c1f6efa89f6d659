"""The dashboard's charts and its comparison of jobs, in a browser."""

import re

import pytest
import test_dashboard
from playwright.sync_api import expect
from test_dashboard import MARKUP, ODD_NAME, append_events, metric

browser, page = test_dashboard.browser, test_dashboard.page
scheduler_flags, site = test_dashboard.scheduler_flags, test_dashboard.site


def titles(page):
    return page.locator(".chart h2 > span")


def chart(page, title):
    return page.locator(".chart").filter(has=page.locator("h2").get_by_text(title, exact=True))


def choice(page, name):
    return page.locator("#choices").get_by_label(name, exact=True)


def tick(page, job):
    return page.get_by_label(f"Compare job {job}", exact=True)


def cells(page, table):
    return page.locator(f"#{table} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def assert_fits_a_phone_and_has_no_markup(page):
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page.locator("img").count() == 0 and page.title() == "troupe"


def test_a_job_plots_the_metrics_that_are_chosen(cluster, site, page):
    cluster.add_node("a", 2)
    job = cluster.submit(optimizer__lr=1e-5).finish()
    logged = {
        "accuracy": [0.91, 0.93, 0.92],
        ODD_NAME: [5],
        "loss": [1000, 100, 0, 10, 1],
        "overflow": [None],
    } | {f"norm/{i}": [i] for i in range(1000)}
    for name, values in logged.items():
        append_events(job, [metric(step, name, value) for step, value in enumerate(values, 1)])

    page.goto(site.link)
    usual = ["loss", "samples_per_second", "accuracy", ODD_NAME, "loss (logged)", "overflow"]
    expect(titles(page)).to_have_text(usual)
    expect(chart(page, "loss").locator(".line")).to_have_count(2)
    expect(chart(page, "accuracy").locator(".value")).to_have_text(["0.91", "0.915", "0.92", "0.925", "0.93"])
    expect(chart(page, ODD_NAME).locator("circle")).to_be_visible()
    expect(chart(page, "overflow")).to_contain_text("No value is finite.")
    expect(page.locator("#choices-note")).to_contain_text("Some metrics are left out.")
    chart(page, "accuracy").locator("circle").nth(1).hover()
    expect(page.locator("#reading td")).to_have_text(["accuracy", "0.93", "step 2"])

    choice(page, "lr").check()
    expect(chart(page, "lr").locator(".value")).to_contain_text(["9.5e-6", "1e-5", "1.05e-5"])
    expect(choice(page, "norm/900")).to_have_count(0)
    page.fill("#filter", "NORM/90")
    choice(page, "norm/900").check()
    choice(page, "loss").click()
    page.check("#log-scale")
    page.reload()
    expect(titles(page)).to_have_text(["val_loss", *usual[1:], "lr", "norm/900"])
    expect(chart(page, "loss (logged)").locator(".value")).to_have_text(["1", "10", "100", "1,000"])
    expect(chart(page, "loss (logged)").locator("polyline")).to_have_count(2)  # it breaks at the 0
    assert_fits_a_phone_and_has_no_markup(page)

    page.goto(f"{site.link}#1?" + "&".join(f"metric=metric:norm/{i}" for i in range(13)))
    expect(titles(page)).to_have_count(12)
    expect(choice(page, "lr")).to_be_disabled()


def test_ticked_jobs_are_compared(cluster, site, page):
    cluster.add_node("a", 4)
    first = cluster.submit(env={"KEY": "secret-1"})
    second = cluster.submit(env={"KEY": "secret-2"}, name=MARKUP, trainer__max_epochs=3)
    append_events(first.finish(), [metric(8, "score", 0.25)])
    append_events(second.finish(), [metric(8, "score", 0.5), metric(12, "score", 0.75), metric(1, "own", 2)])
    append_events(first, [metric(step, "own", step) for step in range(1, 1001)])
    cluster.submit(workers=5)

    page.goto(site.link)
    tick(page, 1).check()
    tick(page, 2).check()
    page.get_by_role("link", name="Compare 2 jobs").click()
    expect(titles(page)).to_have_text(["loss", "val_loss", "samples_per_second", "score", "own"])
    expect(chart(page, "score").locator(".legend .item")).to_have_text(["1 small", f"2 {MARKUP}"])
    lines = chart(page, "loss").locator("polyline").all()
    assert [len(line.get_attribute("points").split()) for line in lines] == [8, 12]
    assert len({line.evaluate("line => getComputedStyle(line).stroke") for line in lines}) == 2
    assert len(chart(page, "own").locator("polyline").first.get_attribute("points").split()) == 200
    assert cells(page, "differences")[1:] == [
        ["env.KEY", "hidden value A", "hidden value B"],
        ["name", "small", MARKUP],
        ["trainer.max_epochs", "2", "3"],
    ]

    choice(page, "val_loss").click()
    choice(page, "samples_per_second").click()
    tick(page, 3).check()
    assert page.url.endswith(
        "#compare?job=1&job=2&job=3&metric=loss&metric=metric%3Ascore&metric=metric%3Aown"
    )
    page.reload()
    expect(tick(page, 3)).to_be_checked()
    expect(titles(page)).to_have_text(["loss", "score", "own"])
    heading, *rows = cells(page, "latest")
    assert heading == ["Job", "State", "Step", "Run time", "loss", "score", "own"]
    assert [row[1:3] + row[5:] for row in rows[:2]] == [
        ["succeeded", "8", "0.25", "1,000"],
        ["succeeded", "12", "0.75", "2"],
    ]
    assert re.fullmatch(r"[\d.e-]+ s", rows[0][3]) and rows[2][1:] == ["queued", "0", "–", "–", "–", "–"]
    assert float(rows[1][4]) == pytest.approx(second.column("loss")[-1], rel=1e-3)
    assert_fits_a_phone_and_has_no_markup(page)

    page.goto(f"{site.link}#compare?" + "&".join(f"job={id}" for id in range(2, 13)))
    expect(page.locator("#compared")).to_have_text("Comparison of 2 jobs")
    expect(page.locator("#compared-note")).to_have_text(re.compile(r"there is no job 4\..*no job 11\.$"))
    expect(tick(page, 1)).to_be_disabled()
    page.close()  # so that it asks for those jobs no more
    page.problems[:] = [problem for problem in page.problems if "status of 404" not in str(problem)]
