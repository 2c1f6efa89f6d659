"""Tables as people save them, and `troupe predict`."""

import csv
import gzip
import io
import json
import shutil

import numpy as np
import pytest
from harness import ROOT, Project

NAMES = ["Länge", "width, cm", "c", "d", "kind"]
KINDS = ["Ahorn", 'Bü"che', "Eiche, alt"]
TABLE = {"data": {"train": {"csv": "table.csv", "label": "kind"}}}


def rows_of(project, number=repr):
    x = (project.x.astype(float) * [1, 1, 1, 3000]).round(2)
    return [
        NAMES,
        *([*(number(float(value)) for value in row), KINDS[y]] for row, y in zip(x, project.y, strict=True)),
    ]


def text_of(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def commas(value):
    return repr(value).replace(".", ",")


def german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


SAVED = {
    "semicolons and decimal commas": lambda p: text_of(rows_of(p, commas), delimiter=";").encode("cp1252"),
    "quoted decimal commas": lambda p: text_of(rows_of(p, commas)).encode(),
    "thousands": lambda p: text_of(rows_of(p, "{:,.2f}".format)).encode(),
    "German thousands": lambda p: text_of(rows_of(p, german), delimiter=";").encode(),
    "tabs in UTF-16": lambda p: text_of(rows_of(p), delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda p: text_of(rows_of(p)).encode("utf-16-be"),
    "a mark and quotes": lambda p: text_of(rows_of(p), quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "old Mac lines": lambda p: text_of(rows_of(p), lineterminator="\r").rstrip().encode(),
    "a title": lambda p: ("sep=;\nTrees, by kind;;;;\n\n" + text_of(rows_of(p), delimiter=";")).encode(),
    "empty rows": lambda p: text_of(rows_of(p), lineterminator="\n,,,,\n\n").encode(),
    "spaces": lambda p: text_of([[f" {cell}\xa0" for cell in row] for row in rows_of(p)]).encode(),
    "an index": lambda p: text_of([[i or "", *row, ""] for i, row in enumerate(rows_of(p))]).encode(),
    "the label first": lambda p: text_of([[row[-1], *row[:-1]] for row in rows_of(p)]).encode(),
    "gzip": lambda p: gzip.compress(text_of(rows_of(p)).encode()),
}


def write(project, rows, name="table.csv"):
    (project.folder / name).write_text(text_of(rows))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("clean"))
    write(project, rows_of(project))
    return project.train(workers=1, device="cpu", **TABLE)


@pytest.mark.parametrize("way", SAVED)
def test_it_gives_the_clean_files_result(project, clean, way):
    (project.folder / "table.csv").write_bytes(SAVED[way](project))
    run = project.train(workers=1, **TABLE)
    assert run.model_bytes() == clean.model_bytes()
    assert (run.out / "table.json").read_text() == (clean.out / "table.json").read_text()


@pytest.mark.parametrize("labels", [KINDS, ["0", "1.0", "2"], ["-1", "2", "10"]])
def test_a_table_is_its_arrays(project, labels):
    rows = rows_of(project)
    write(project, [NAMES, *([*row[:-1], labels[KINDS.index(row[-1])]] for row in rows[1:])])
    arrays = project.source("same-", np.array([row[:-1] for row in rows[1:]], float), project.y)
    assert project.train(**TABLE).model_bytes() == project.train(data={"train": arrays}).model_bytes()


def test_later_tables_are_matched_by_name(project, clean):
    rows = rows_of(project)
    write(project, rows[:3], "a.csv")
    write(project, [row[::-1] for row in [NAMES, *rows[3:]]], "b.csv")
    sources = [{"csv": name, "label": "kind"} for name in ("a.csv", "b.csv")]
    assert project.train(workers=1, data={"train": sources}).model_bytes() == clean.model_bytes()


@pytest.mark.parametrize(
    ("row", "column", "cell", "message"),
    [
        (7, 2, "", "line 8, column 3 (c): the cell is empty"),
        (7, 4, "", "line 8, column 5 (kind): the cell is empty"),
        (9, 0, "n/a", "line 10, column 1 (Länge): 'n/a' is not a number"),
        (9, 0, "nan", "line 10, column 1 (Länge): 'nan' is not a number"),
        (30, 3, "1,5", "line 31, column 4 (d): '1,5' is not a number written as the others are"),
        (2, 3, "1e99", "line 3, column 4 (d): '1e99' is beyond single precision"),
        (50, 4, "Esche", "line 51, column 5 (kind): 'Esche' makes 4 different labels, but the model has 3"),
        (0, 4, "kinds", "has no column 'kind'; did you mean 'kinds'?"),
        (0, 3, "c", "line 1: 2 columns are named 'c'"),
        (0, 3, "", "has 3 columns of inputs"),
    ],
)
def test_a_bad_cell_is_named(project, row, column, cell, message):
    rows = [list(row) for row in rows_of(project)]
    rows[row][column] = cell
    write(project, rows)
    assert f"table.csv: {message}" in project.refusal(**TABLE)


def test_a_comma_that_could_be_either_is_refused(project):
    write(project, [NAMES, [1, 2, 3, "4,500", "a"], [1, 2, 3, 900, "b"]])
    assert "line 2, column 4 (d): nothing tells whether the comma in '4,500'" in project.refusal(**TABLE)


def outputs_of(run, x):
    weights = run.weights()
    hidden = np.maximum(x @ weights["layers.0.weight"].T + weights["layers.0.bias"], 0)
    return hidden @ weights["layers.1.weight"].T + weights["layers.1.bias"]


def test_predict_names_the_classes_without_the_training_data(project):
    rows = [NAMES, *([*map(float, x), KINDS[y]] for x, y in zip(project.x, project.y, strict=True))]
    write(project, rows)
    run = project.train(**TABLE, trainer__max_epochs=20)
    (project.folder / "table.csv").unlink()
    write(project, [["id" if i == 0 else i, *row[3::-1]] for i, row in enumerate(rows)], "new.csv")

    command = [
        "predict",
        run.out / "job.yaml",
        "--weights",
        run.out / "model.safetensors",
        "--input",
        "new.csv",
    ]
    found = list(csv.DictReader(io.StringIO(project.command(*command).finish().stdout)))
    odds = np.exp(outputs_of(run, project.x))
    assert [row["prediction"] for row in found] == [KINDS[i] for i in odds.argmax(1)]
    assert [float(row["probability"]) for row in found] == pytest.approx(odds.max(1) / odds.sum(1), rel=1e-4)
    assert json.loads((run.out / "table.json").read_text())["classes"] == {
        kind: i for i, kind in enumerate(KINDS)
    }

    project.command(*command, "--out", "classes.npy").finish()
    assert np.array_equal(np.load(project.folder / "classes.npy"), odds.argmax(1))
    assert "never overwrites" in project.command(*command, "--out", "classes.npy").finish(2).stderr


def test_predict_gives_values_for_the_validation_data(project):
    source = project.source("values-", project.x, project.x[:, :3])
    run = project.train(model__loss="mse", data={"train": source, "val": source})
    project.command("predict", run.out / "job.yaml", "--weights", run.out, "--out", "values.npy").finish()
    np.testing.assert_allclose(np.load(project.folder / "values.npy"), outputs_of(run, project.x), atol=1e-5)
    assert "--weights is needed" in project.command("evaluate", "job.yaml").finish(2).stderr


def test_training_from_weights_keeps_their_columns_and_classes(project, cluster):
    job = shutil.copytree(ROOT / "examples/table", project.folder, dirs_exist_ok=True) / "job.yaml"
    rows = [line.split(";") for line in job.with_name("shapes.csv").read_text().splitlines()]
    rows = [row[::-1] for row in rows if len(row) > 1 and "circle" not in row]
    job.with_name("other.csv").write_text("".join(";".join(row) + "\n" for row in rows))

    weights = f"{project.train().out.name}/model.safetensors"
    again = {"model__weights": weights, "data__train__csv": "other.csv", "trainer__max_epochs": 1}
    cluster.add_node("a")
    for results in (project.train(**again), cluster.submit(**again).finish()):
        assert results.column("loss")[0] < 0.5
