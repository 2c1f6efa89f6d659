"""Tables that are very wide, or whose labels a spreadsheet would take for formulas."""

import csv


def train_and_predict(project, rows):
    """Returns the label that is predicted for each row of the table."""
    with (project.folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    project.job.write_text(
        f"model: {{plugin: mlp, sizes: [{len(rows[0]) - 1}, 2]}}\n"
        "data: {train: {csv: table.csv, label: label}, val: {csv: table.csv, label: label}}\n"
        "optimizer: {name: adamw, lr: 0.1}\n"
        "trainer: {max_steps: 30, batch_size: 4}\n"
        "checkpoint: {every_steps: 100}\n"
    )
    flags = "--weights", project.train().out, "--input", "table.csv", "--out", "answers.csv"
    project.command("predict", "job.yaml", *flags).finish()
    _, *answers = csv.reader((project.folder / "answers.csv").read_text().splitlines())
    return [answer[0] for answer in answers]


def test_the_last_of_a_hundred_thousand_columns_is_read(project):
    count, labels = 100_000, ["ill", "well", "well", "ill"]
    rows = [[f"ENSG{index:011}" for index in range(count)] + ["label"]]
    rows += [[0] * (count - 1) + [1 if label == "ill" else -1, label] for label in labels]
    assert train_and_predict(project, rows) == labels


def test_predict_writes_no_spreadsheet_formula(project):
    rows = [("x", "label"), *[(-1, "=1+1"), (1, "@SUM(1+1)")] * 2]
    assert train_and_predict(project, rows) == ["'=1+1", "'@SUM(1+1)"] * 2
