"""Tables as people save them, and `troupe predict`."""

import csv
import gzip
import io
import shutil
import unicodedata

import numpy as np
import pytest
from harness import ROOT, Project
from tables import german, inputs_of, job, predict, schema_of, tensors_of, text_of, write

NAMES = ["Länge", "width, cm", "c", "d", "kind"]
KINDS = ["Ahorn", 'Bü"che', "Eiche, alt"]
TABLE = {"data": {"train": {"csv": "table.csv", "label": "kind"}}}


def numbers_of(project):
    return (project.x.astype(float) * [1, 1, 1, 3000]).round(2)


def rows_of(project, number=repr):
    rows = zip(numbers_of(project), project.y, strict=True)
    return [NAMES, *([*(number(float(value)) for value in row), KINDS[y]] for row, y in rows)]


def commas(value):
    return repr(value).replace(".", ",")


def as_r_writes(rows, delimiter):
    """Text in quotes, and row names that have no cell in the header."""
    rows = [rows[0], *([str(i), *row] for i, row in enumerate(rows[1:], 1))]
    return text_of(rows, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)


def aligned(rows):
    return "".join(
        " ".join(text_of([[cell]], delimiter=" ")[:-1].rjust(14) for cell in row) + " \n" for row in rows
    )


SAVED = {
    "tabs": lambda p: text_of(rows_of(p), delimiter="\t", lineterminator="\r\n"),
    "a mark and quotes": lambda p: "\ufeff" + text_of(rows_of(p), quoting=csv.QUOTE_ALL),
    "old Mac lines": lambda p: text_of(rows_of(p), lineterminator="\r").rstrip(),
    "a title": lambda p: "sep=;\nTrees, by kind;;;;\nkind;tree\n\n" + text_of(rows_of(p), delimiter=";"),
    "empty rows": lambda p: text_of(rows_of(p), lineterminator="\n,,,,\n\n"),
    "padding": lambda p: text_of([[f" {cell}\xa0" for cell in row] for row in rows_of(p)]),
    "an index": lambda p: text_of([[i or "", *row, ""] for i, row in enumerate(rows_of(p))]),
    "the label first": lambda p: text_of([[row[-1], *row[:-1]] for row in rows_of(p)]),
    "decomposed accents": lambda p: unicodedata.normalize("NFD", text_of(rows_of(p))),
    "two tables joined": lambda p: text_of([*rows_of(p)[:9], NAMES, *rows_of(p)[9:]]),
    "spaces": lambda p: text_of(rows_of(p), delimiter=" "),
    "aligned": lambda p: aligned(rows_of(p)),
    "numpy's header": lambda p: "# " + text_of(rows_of(p), delimiter=" "),
    "R's spaces": lambda p: as_r_writes(rows_of(p, float), " "),
    "bare row names": lambda p: text_of([NAMES, *([i, *row] for i, row in enumerate(rows_of(p)[1:]))]),
    "R's commas": lambda p: as_r_writes(rows_of(p, float), ","),
}

# The way to spell a number, the delimiter, and what the weights then say of it.
NOTATIONS = {
    "decimal commas": (commas, ";", ("comma", False)),
    "quoted decimal commas": (commas, ",", ("comma", False)),
    "thousands": ("{:,.2f}".format, ",", ("point", True)),
    "German thousands": (german, ";", ("comma", True)),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("clean"))
    write(project, rows_of(project))
    return project.train(**job(4))


@pytest.mark.parametrize("way", SAVED)
def test_it_gives_the_clean_files_result(project, clean, way):
    (project.folder / "table.csv").write_text(SAVED[way](project), newline="")
    assert project.train(**job(4)).model_bytes() == clean.model_bytes()


@pytest.mark.parametrize("way", NOTATIONS)
def test_another_notation_gives_the_same_tensors(project, clean, way):
    spell, delimiter, (mark, is_grouped) = NOTATIONS[way]
    write(project, rows_of(project, spell), delimiter=delimiter)
    run = project.train(**job(4))
    assert tensors_of(run) == tensors_of(clean)
    assert schema_of(run) == schema_of(clean) | {"decimal": mark, "thousands": is_grouped}


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16", "utf-16be"])
def test_another_encoding_is_refused_until_it_is_given(project, encoding):
    labels = ["góry", "las", "łąka"]
    rows = [[*"abcd", "kind"], *([*row, labels[y]] for row, y in zip(project.x, project.y, strict=True))]
    (project.folder / "table.csv").write_bytes(gzip.compress(text_of(rows).encode(encoding)))
    assert "set data.train.encoding" in project.refusal(**job(4))
    run = project.train(**job(4, encoding=encoding))
    assert list(schema_of(run)["classes"].values()) == labels

    assert "set input.encoding" in predict(project, run, "table.csv", status=2)
    expected = predict(project, run, write(project, rows, "plain.csv"))
    assert predict(project, run, "table.csv", f"input.encoding={encoding}") == expected


@pytest.mark.parametrize("labels", [KINDS, ["0", "1.0", "2"], ["-1", "2", "10"]])
def test_a_table_is_its_arrays(project, labels):
    rows = rows_of(project)
    write(project, [NAMES, *([*row[:-1], labels[KINDS.index(row[-1])]] for row in rows[1:])])
    arrays = project.source("same-", numbers_of(project), project.y)
    assert tensors_of(project.train(**TABLE)) == tensors_of(project.train(data={"train": arrays}))


def test_later_tables_are_matched_by_name(project, clean):
    rows = rows_of(project)
    write(project, rows[:3], "a.csv")
    write(project, [row[::-1] for row in [[name.upper() for name in NAMES], *rows[3:]]], "b.csv")
    sources = [{"csv": name, "label": "kind"} for name in ("a.csv", "b.csv")]
    assert project.train(workers=1, data={"train": sources}).model_bytes() == clean.model_bytes()


@pytest.mark.parametrize(
    ("row", "column", "cell", "message"),
    [
        (7, 4, "", "line 8, column 5 (kind): the empty cell leaves the row without a label"),
        (7, 4, "NA", "line 8, column 5 (kind): 'NA' leaves the row without a label"),
        (9, 0, "-", "line 10, column 1 (Länge): '-' is not a number; correct it, or delete a row of units"),
        (1, 0, "cm", "line 2, column 1 (Länge): 'cm' is not a number"),
        (9, 0, "inf", "line 10, column 1 (Länge): 'inf' is not a number"),
        (9, 0, "$1.50", "line 10, column 1 (Länge): '$1.50' is not a number; write a plain number"),
        (
            30,
            3,
            "1,5",
            "line 31, column 4 (d): '1,5' is not a number with a decimal point, as the others are",
        ),
        (30, 2, "1,500", "line 31, column 3 (c): '1,500' could be a fraction or a number of thousands"),
        (2, 3, "1e99", "line 3, column 4 (d): '1e99' is beyond single precision"),
        (50, 4, "Esche", "line 51, column 5 (kind): 'Esche' makes 4 different labels, but the model has 3"),
        (0, 4, "kinds", "has no column 'kind'; did you mean 'kinds'?"),
        (0, 3, "c", "line 1: several columns are named 'c'"),
        (0, 3, "", "the model has 4 inputs, but 3 columns, from 'Länge' to 'c', make 3 inputs"),
    ],
)
def test_a_bad_cell_is_named(project, row, column, cell, message):
    rows = [list(row) for row in rows_of(project)]
    rows[row][column] = cell
    write(project, rows)
    assert f"table.csv: {message}" in project.refusal(**TABLE)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("Source: a survey", "line 52 has 1 cell, but line 1 makes 5 columns"),
        ("1,2,3,4,500,Ahorn", "line 52 has 6 cells"),
        ('1,2,3,4,"Ahorn\n1,2,3,4,Ahorn', "line 52, column 5 (kind): '\"Ahorn' begins with a quote"),
        ("1,2,3,4,500,", "line 52 has 6 cells"),
        ('1,2,3,4,"Ahorn\n1,2,3,4,Ahorn"', "lines 52 to 53 each look like a row, but quotes join them"),
        ("{},{},{},{},Total", "its last row has the totals of the others"),
    ],
)
def test_a_row_that_is_no_sample_is_named(project, ending, message):
    ending = ending.format(*numbers_of(project).sum(0).round(2))
    (project.folder / "table.csv").write_text(text_of(rows_of(project)) + ending)
    assert message in project.refusal(**job(4, classes=4))


@pytest.mark.parametrize(
    ("delimiter", "cell", "trained", "expected"),
    [
        (",", "1.250", None, 1.25),
        (";", "1,250", None, 1.25),
        (";", "1.250", None, None),
        ("\t", "1.250", None, None),
        (",", "1,250", None, None),
        (";", "1.250", ("point", False), 1.25),
        (";", "1.250", ("comma", True), 1250),
        ("\t", "1,250", ("comma", False), 1.25),
        (",", "1,250", ("point", True), 1250),
        (";", "1.250", ("comma", False), None),
        (";", "1,250", ("point", False), None),
        (",", "1.250", ("comma", True), None),
        (";", "1,250", ("point", True), None),
        (",", "1,250", ("comma", False), None),
        (";", "1.25", ("comma", True), 1.25),
    ],
)
def test_a_number_that_could_be_either_is_read_as_in_training_or_refused(
    project, delimiter, cell, trained, expected
):
    schema = trained and {"format": 2, "inputs": ["a", "b"], "decimal": trained[0], "thousands": trained[1]}
    name = write(project, [["a", "b"], [640, 1], [cell, 2]], delimiter=delimiter)
    if expected:
        assert inputs_of(project, name, 2, schema=schema)[1, 0] == expected
        return
    refusal = inputs_of(project, name, 2, schema=schema, status=2)
    assert f"line 3, column 1 (a): '{cell}' could be a fraction" in refusal and "set input.decimal" in refusal
    told = [
        inputs_of(project, name, 2, f"input.decimal={mark}", schema=schema) for mark in ("point", "comma")
    ]
    assert [each[1, 0] for each in told] == ([1.25, 1250] if "." in cell else [1250, 1.25])


def test_the_notation_travels_inside_the_weights(project):
    write(project, rows_of(project, german), delimiter=";")
    run = project.train(**job(4), data__normalize={"std": 1000})
    alone = shutil.copy(run.out / "model.safetensors", project.folder / "alone.safetensors")
    grouped, plain = ([NAMES[:4], [1, 2, 3, cell]] for cell in ("1.250", "1250"))
    expected = predict(project, run, write(project, plain, "plain.csv", delimiter=";"))
    assert predict(project, run, write(project, grouped, "new.csv", delimiter=";"), weights=alone) == expected


@pytest.mark.parametrize("first_class", [0, 1])
def test_a_table_with_no_header_keeps_its_first_row(project, first_class):
    rows = [[y, *x] for x, y in zip(numbers_of(project), [first_class, *project.y[1:]], strict=True)]
    write(project, [range(5), *rows])  # a data frame's default names
    named = project.train(**job(4, label="0"))
    assert named.column("samples")[:4] == [16, 16, 16, 2]

    write(project, rows)
    assert "line 1 has numbers where a header would" in project.refusal(**job(4, label="0"))
    assert project.train(**job(4, label="0", header=False)).model_bytes() == named.model_bytes()

    new = write(project, [row[1:] for row in rows], "new.csv")
    assert "set input.header" in predict(project, named, new, status=2)
    assert "set input.label" in predict(project, named, "table.csv", "input.header=no", status=2)
    assert predict(project, named, new, "input.header=no") == predict(
        project, named, "table.csv", "input.header=no", "input.label=0"
    )


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([[0.5, 1, 2, 3, "Ahorn"], [1.5, 2, 3, 4, "Eiche"], [1, 2, 3, 4, "Ahorn"]], job(4, label="Ahorn")),
        ([[0, 1, 2], [1, 1, 5], [2, 0, 3]], job(2, label="0")),
        ([[1, 2, 3], [1.5, 1, 0], [2.5, 0, 1]], job(2, label="3")),
        ([[5.1, 3.5, "setosa"], [4.9, 3, "setosa"]], job(2, label="2")),
        ([[39, "Gov", 13], [50, "Self", 2], [38, "Gov", 9]], job(2, label="2", header=True)),
        ([[1, "male", 2.5], [0, "female", 1.5]], job(3, label="1")),
    ],
)
def test_a_first_row_that_may_be_a_sample_is_not_taken_for_a_header(project, rows, settings):
    write(project, rows)
    assert "set data.train.header" in project.refusal(**settings)


@pytest.mark.parametrize(
    "row", ["5.1,3.5,Iris setosa", "5,1;3,5;Iris setosa", "5.1\t3.5\tIris setosa", '5.1   3.5\t"Iris setosa"']
)
@pytest.mark.parametrize("count", [1, 3])
def test_the_delimiter_is_found_without_a_header(project, row, count):
    (project.folder / "table.csv").write_text(f"{row}\n" * count)
    schema = schema_of(project.train(**job(2, label="2", header=False)))
    assert (schema["means"], schema["classes"]) == (pytest.approx([5.1, 3.5]), {"0": "Iris setosa"})


def test_spaces_are_the_last_resort_without_a_header(project):
    write(project, [["18 to 25 years", 1.5, 0], ["26 to 40 years", 2.5, 1]])
    schema = schema_of(project.train(**job(3, label="2", header=False)))
    assert schema["categories"] == {"0": ["18 to 25 years", "26 to 40 years"]}

    val = {"csv": write(project, [[0, "18 to 25 years", 1.5, 0]], "val.csv"), "label": "3", "header": False}
    assert "where the label is '2'" in project.refusal(**job(3, label="2", header=False), data__val=val)


def test_a_delimiter_that_is_given_is_obeyed(project):
    (project.folder / "table.csv").write_text("1;5,2;5,0\n")
    assert schema_of(project.train(**job(2, label="2", header=False, delimiter="comma")))["categories"] == {
        "0": ["1;5"],
        "1": ["2;5"],
    }


@pytest.mark.parametrize("header", [["", "size", "Na", "spam"], ["size", "Na", "spam"]], ids=["pandas", "R"])
def test_a_sample_that_holds_the_labels_name_is_no_header(project, header):
    rows = [[f"{i}", ["large", "small"][i % 2], i / 2, ["ham", "spam"][i % 3 == 2]] for i in range(9)]
    write(project, [["# columns:", *header[-2:]], header, *rows], delimiter="\t")
    run = project.train(**job(3, label="spam"))
    assert (run.column("samples")[0], schema_of(run)["inputs"]) == (9, ["size", "Na"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,kind\n1,2,0\n4.5,1\n", "line 3 has 2 cells"),
        ("a,b,note\n1,250,3,\n4,5,\n", "line 2 has 4 cells"),
        ("a\tb\n1\t2\t9\n4\t5\t9\n", "line 2 has 3 cells"),
        ("a,b,\n1,2,\n3,4,check\n", "line 3 has 3 cells, but line 1 makes 2 columns"),
        ('"a","b"\n"1",7.5,\n', "put a delimiter before that line if they begin with their names"),
        (" a b\n0 7.5 \n1  6.5\n", "line 2 has 2 cells, but line 1 makes 3 columns"),
    ],
)
def test_a_row_whose_cells_may_have_moved_is_refused(project, text, message):
    (project.folder / "new.csv").write_text(text)
    assert message in inputs_of(project, "new.csv", 2, schema={"format": 2, "inputs": ["a", "b"]}, status=2)


def test_training_tables_that_differ_leave_no_notation(project):
    write(project, rows_of(project), "a.csv")
    write(project, rows_of(project, german), "b.csv", delimiter=";")
    sources = [{"csv": name, "label": "kind"} for name in ("a.csv", "b.csv", "a.csv")]
    assert schema_of(project.train(data={"train": sources}))["decimal"] is None


def test_a_model_of_arrays_takes_a_tables_columns_in_their_order(project):
    x = numbers_of(project).astype("f4")
    frame = [["", *range(4)], *([i, *row] for i, row in enumerate(x))]
    np.testing.assert_array_equal(inputs_of(project, write(project, frame, "new.dat"), 4), x)
    assert "set input.header" in inputs_of(project, write(project, x), 4, status=2)
    np.testing.assert_array_equal(inputs_of(project, "table.csv", 4, "input.header=false"), x)
    assert inputs_of(project, write(project, [["a"], ["1 250"], ["2 500"]]), 1).tolist() == [[1250], [2500]]
    assert "the weights hold no mean" in inputs_of(project, write(project, [["a"], [1], ["NA"]]), 1, status=2)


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
    assert schema_of(run)["classes"] == {str(i): kind for i, kind in enumerate(KINDS)}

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
    path = shutil.copytree(ROOT / "examples/table", project.folder, dirs_exist_ok=True) / "job.yaml"
    rows = [line.split(";") for line in path.with_name("shapes.csv").read_text().splitlines()]
    rows = [row[::-1] for row in rows if len(row) > 1 and "circle" not in row]
    path.with_name("other.csv").write_text("".join(";".join(row) + "\n" for row in rows))

    weights = f"{project.train().out.name}/model.safetensors"
    again = {"model__weights": weights, "data__train__csv": "other.csv", "trainer__max_epochs": 1}
    cluster.add_node("a")
    for results in (project.train(**again), cluster.submit(**again).finish()):
        assert results.column("loss")[0] < 0.5
