"""How a table's columns become inputs, and how that stays with the weights."""

import json
import re
import shutil
import unicodedata

import numpy as np
import pytest
from harness import ROOT
from safetensors.numpy import save_file
from tables import inputs_of, job, predict, schema_of, tensors_of, write

KINDS = ["ash", "elm", "oak"]
ISLANDS = ["Long Reef", "North Rock", "Skerry"]


def table_of(project, labels=None, **columns):
    """Two columns of numbers, then the others, then the label."""
    x = project.x.astype(float).round(2)
    columns = {"a": x[:, 0], "b": x[:, 1], **columns, "kind": labels or [KINDS[y] for y in project.y]}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def assert_trains_as(project, run, *columns):
    x = np.column_stack([project.x[:, :2].astype(float).round(2), *columns])
    settings = {**job(x.shape[1]), "data": {"train": project.source("same-", x, project.y)}}
    assert tensors_of(run) == tensors_of(project.train(**settings))


def advice_in(refusal):
    return "--set=" + re.search(r"data\.table\.\w+=(\[.*?\]|\w+)", refusal)[0]


def test_a_column_of_text_takes_an_input_for_each_category(project):
    islands, is_even = [ISLANDS[y] for y in project.y], np.arange(50) % 2 == 0
    write(project, table_of(project, island=islands, even=is_even))
    assert "4 columns, from 'a' to 'even', make 6 inputs ('island' takes 3" in project.refusal(**job(4))
    run = project.train(**job(6))
    assert_trains_as(project, run, np.eye(3)[project.y], is_even)

    new = write(
        project,
        [["even", "island", "b", "a"], [0, "Skerry", 1, 2], ["TRUE", "north rock", 3, 4], [1, "", 5, 6]],
    )
    expected = [[2, 1, 0, 0, 1, 0], [4, 3, 0, 1, 0, 1], [6, 5, 0, 0, 0, 1]]
    assert inputs_of(project, new, 6, schema=schema_of(run)).tolist() == expected

    write(project, [["even", "island", "b", "a"], [0, "Holm", 1, 2]])
    refusal = predict(project, run, new, status=2)
    assert "line 2, column 2 (island): 'Holm' is not among the categories" in refusal
    ignored = inputs_of(project, new, 6, advice_in(refusal).removeprefix("--set="), schema=schema_of(run))
    assert ignored.tolist() == [[2, 1, 0, 0, 0, 0]]


def test_categories_and_means_come_from_all_the_training_tables(project):
    rows = table_of(project, island=sorted(ISLANDS[y] for y in project.y), age=[*range(100, 149), ""])
    write(project, rows)
    parts = [write(project, [rows[0], *part], f"{i}.csv") for i, part in enumerate([rows[1:4], [], rows[4:]])]
    sources = [{"csv": name, "label": "kind"} for name in parts]
    assert project.train(**job(7), data__train=sources).model_bytes() == project.train(**job(7)).model_bytes()


@pytest.mark.parametrize(
    ("gap", "is_usual"), [("", True), ("NA", True), ("nan", True), ("?", True), ("-", False)]
)
def test_a_missing_number_becomes_the_mean_and_sets_an_input_of_its_own(project, gap, is_usual):
    is_missing, ages = np.arange(50) % 5 == 0, 20 + np.arange(50) % 7 / 2
    write(project, table_of(project, age=np.where(is_missing, gap, ages)))
    if not is_usual:
        assert advice_in(project.refusal(**job(4))) == f'--set=data.table.missing=["{gap}"]'
    run = project.train(**job(4, table=None if is_usual else {"missing": [gap]}))
    mean = ages[~is_missing].mean()
    assert_trains_as(project, run, np.where(is_missing, mean, ages), is_missing)

    schema = schema_of(run)
    found = inputs_of(project, write(project, [["a", "b", "age"], [1, 2, gap], ["", 2, 3]]), 4, schema=schema)
    np.testing.assert_allclose(
        found, [[1, 2, mean, 1], [project.x[:, 0].round(2).mean(), 2, 3, 0]], atol=1e-6
    )


def test_an_empty_row_gets_its_prediction_if_training_had_such_gaps(project):
    schema = {"format": 2, "inputs": ["a"], "means": [7], "missing_indicators": ["a"]}
    (project.folder / "new.csv").write_text('a\n1.5\n""\n\n3.5\n')
    assert inputs_of(project, "new.csv", 2, schema=schema).tolist() == [[1.5, 0], [7, 1], [7, 1], [3.5, 0]]


def test_the_jobs_markers_replace_the_usual_ones(project):
    regions, depths = ["EU", "NA", ""] * 16 + ["EU"] * 2, ["-999.0", "3.5"] * 25
    write(project, table_of(project, region=regions, depth=depths))
    assert schema_of(project.train(**job(5)))["categories"] == {"region": ["", "EU"]}
    schema = schema_of(project.train(**job(7, table={"missing": [-999]})))
    assert (schema["categories"], schema["missing_indicators"]) == ({"region": ["", "EU", "NA"]}, ["depth"])


SHUFFLED = np.random.default_rng(0).permutation(50)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Id", range(1, 51)),
        ("patient", range(50)),
        ("patient", SHUFFLED + 1),
        ("PassengerId", SHUFFLED * 7 + 892),
        ("row no.", range(500, 550)),
        ("sample_id", [f"S{i:03}" for i in SHUFFLED]),
        ("notes", [""] * 50),
    ],
)
def test_a_column_that_numbers_the_rows_or_is_empty_is_no_input(project, name, cells):
    write(project, table_of(project, **{name: cells}))
    assert re.search(
        f"'{name}' (numbers the rows|has no values), so it is left out", project.refusal(**job(3))
    )
    assert_trains_as(project, project.train(**job(2)))


def test_other_whole_numbers_are_inputs(project):
    columns = {"year": range(1970, 2020), "store_id": SHUFFLED % 7, "valid": SHUFFLED * 3, "day": range(50)}
    write(project, table_of(project, **columns))
    assert_trains_as(project, project.train(**job(6, table={"numeric": ["day"]})), *columns.values())


@pytest.mark.parametrize(
    "cells",
    [
        [f"Ms {i}" for i in range(50)],
        [f"2024-01-{i % 20 + 1:02}" for i in range(50)],
        [f"${i}" for i in range(50)],
        [f"{i % 20} kg" for i in range(50)],
    ],
    ids=["names", "dates", "prices", "units"],
)
def test_text_too_varied_for_categories_is_refused_with_advice_that_works(project, cells):
    write(project, table_of(project, **{"one, it": cells, "other": cells}))
    refusal = project.refusal(**job(2))
    assert (
        f"line 2, column 3 (one, it): '{cells[0]}' is not a number, and its column is too varied" in refusal
    )
    assert advice_in(refusal) == '--set=data.table.ignore=["one, it", other]'
    assert_trains_as(project, project.train(**job(2, table={"ignore": ["one, it", "other"]})))


def test_numbers_far_down_a_column_of_text_are_noticed(project):
    write(project, [["dose", "kind"], *[["-", 0]] * 5000, [0.25, 1]])
    assert advice_in(project.refusal(**job(2))) == '--set=data.table.missing=["-"]'


def test_numbers_may_be_categories(project):
    write(project, table_of(project, rooms=[["1", "2.0", "3+"][y] for y in project.y], floor=project.y * 10))
    assert advice_in(project.refusal(**job(6))) == "--set=data.table.categorical=[rooms]"
    run = project.train(**job(8, table={"categorical": ["Rooms", "floor"]}))
    assert schema_of(run)["categories"] == {"rooms": ["1", "2", "3+"], "floor": ["0", "10", "20"]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"ignore": ["bb"]}, "has no column 'bb'"),
        ({"categorical": ["kind"]}, "'kind' is the label"),
        ({"ignore": ["a"], "numeric": ["a"]}, "'a' is in another of data.table's lists too"),
        ({"ignore": ["a", "b"]}, "has no column for inputs"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(project, table, message):
    write(project, table_of(project))
    assert message in project.refusal(**job(2, table=table))


def test_table_settings_need_a_table(project):
    assert "data.table: is for tables" in project.refusal(data__table={"ignore": ["a"]})


def with_second_spelling(project, first, second):
    labels = [[first, "juice", "water"][y] for y in project.y]
    write(
        project,
        table_of(project, [second if each == first and i % 2 else each for i, each in enumerate(labels)]),
    )


def test_an_accent_is_the_same_however_it_is_composed(project):
    with_second_spelling(project, "café", unicodedata.normalize("NFD", "café"))
    assert list(schema_of(project.train(**job(2, 4)))["classes"].values()) == ["café", "juice", "water"]


@pytest.mark.parametrize(
    ("first", "second"), [("café", "CAFÉ"), ("1.1", "1.10"), ("7", "007"), ("a b", "a\xa0 b")]
)
def test_labels_that_may_be_one_are_refused_until_the_job_says(project, first, second):
    with_second_spelling(project, first, second)
    assert "may be another spelling of" in project.refusal(**job(2, 4))
    assert len(schema_of(project.train(**job(2, 4, table={"spellings": "merge"})))["classes"]) == 3
    assert {first, second} < set(
        schema_of(project.train(**job(2, 4, table={"spellings": "keep"})))["classes"].values()
    )


def evaluate(project, weights, *settings, status=0):
    flags = "--set=model.sizes=[2, 9, 3]", "--set=data={train: {csv: table.csv, label: kind}}", *settings
    done = project.command("evaluate", "job.yaml", "--weights", weights, *flags).finish(status)
    return done.stderr if status else json.loads(done.stdout)


def test_weights_that_were_copied_alone_know_their_columns_and_classes(project):
    rows = table_of(project)
    write(project, rows)
    run = project.train(**job(2), callbacks=[{"plugin": "best_model", "monitor": "loss"}])
    rows = [row for row in rows if row[-1] != "ash"]
    write(project, rows)
    expected = evaluate(project, run.out)

    write(project, [row[::-1] for row in rows])
    assert evaluate(project, shutil.copy(run.out / "model.safetensors", project.folder / "alone")) == expected
    assert b"troupe_table" in (run.out / "best.safetensors").read_bytes()
    assert "names 'a', but the weights were trained on it as numbers" in evaluate(
        project, "alone", "--set=data.table.ignore=[a]", status=2
    )
    assert "the input 'a', other than the label's" in evaluate(
        project, "alone", "--set=data.train.label=a", status=2
    )


def test_weights_that_name_no_columns_are_only_a_start_unless_the_job_says(project):
    write(project, table_of(project))
    run = project.train(**job(2))
    save_file(run.weights(), project.folder / "foreign.safetensors")
    assert "has no table.json beside it" in evaluate(project, "foreign.safetensors", status=2)
    by_position = evaluate(project, "foreign.safetensors", "--set=data.table.columns=by_position")
    assert by_position == evaluate(project, run.out)
    tuned = [project.train(**job(2), model__weights=str(each)) for each in ("foreign.safetensors", run.out)]
    assert tuned[0].model_bytes() == tuned[1].model_bytes()


def test_a_resume_on_other_data_does_not_give_the_weights_other_meanings(project):
    rows = table_of(project)
    write(project, rows)
    resume = "--resume", project.train(**job(2)).out
    settings = {**job(2), "checkpoint__resume_on_other_data": True, "trainer__max_epochs": 4}
    write(project, [row[::-1] for row in rows])
    assert "the table's columns" in project.refusal(*resume, **settings)
    write(project, [row for row in rows if row[-1] != "ash"])
    assert "the table's labels" in project.refusal(*resume, **settings)
    write(project, rows[:-1])
    assert project.train(*resume, **settings).column("step")[0] == 9


def test_what_the_first_release_stored_for_a_table_opens(project):
    shutil.copytree(ROOT / "tests/stored/table-1", project.folder, dirs_exist_ok=True)
    score = project.command("evaluate", "job.yaml", "--weights", "model.safetensors").finish().stdout
    assert json.loads(score) == pytest.approx({"val_loss": 0.48208522, "val_accuracy": 1, "samples": 16})

    resumed = project.train("--resume", "checkpoint")
    assert resumed.column("step") == [39, 40]
    assert resumed.column("loss")[-1] == pytest.approx(0.4437, abs=1e-4)
    new = write(project, [["height", "width"], [0.1, 1.9], [1.9, 0.1]], "new.csv")
    assert [row["prediction"] for row in predict(project, resumed, new, weights=".")] == ["wide", "tall"]

    (project.folder / "table.json").unlink()
    assert "has no table.json beside it" in project.refusal(model__weights="model.safetensors")
