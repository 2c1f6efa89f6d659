"""Random tables in random dialects give back the numbers that were written."""

import csv
import gzip
import json
import os
import random
import unicodedata

import numpy as np
import pytest
from safetensors.numpy import save_file
from tables import inputs_of, text_of

SEEDS = range(int(os.environ.get("TROUPE_TABLE_SEEDS", 80)))
NAMES = [
    "a",
    "Länge",
    "width, cm",
    'the "top"',
    "x;y",
    "p|q",
    "two\nlines",
    "größe [m²]",
    "T (°C)",
    "b_2",
    "Q",
]
LABELS = [["ash", "elm", "red oak"], ["0", "1", "2"], ["1st, best", 'Bü"che', "été"], ["-1", "2", "10"]]
TITLES = ["Measurements", "Trees, by kind", "Exported 2024-05-01; version 2", "# made by a script", ""]
ENCODINGS = ["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16le", "utf-32", "cp1252"]


def random_column(rng, rows):
    """Its numbers, and their count of decimals. None is for as many as tell the number."""
    scale, decimals = 10 ** rng.uniform(-1, 7), rng.choice([0, 1, 2, 3, 3, 4, None])
    numbers = [rng.gauss(0, scale) for _ in range(rows)]
    return numbers if decimals is None else [round(each, decimals) for each in numbers], decimals


class Dialect:
    def __init__(self, rng):
        self.rng = rng
        self.delimiter = rng.choice(",,;;\t| ")
        self.mark = rng.choice(".,")
        self.thousands = rng.choice(["", "", "", {".": ",", ",": "."}[self.mark], " ", "'", "\xa0"])
        self.minus = rng.choice("---−")
        self.quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        self.line_end = rng.choice(["\n", "\r\n", "\r"])
        self.padding = "" if self.delimiter == " " else rng.choice(["", "", " ", "\xa0"])
        self.encoding = rng.choice(ENCODINGS)
        self.accents = "NFC" if self.encoding == "cp1252" else rng.choice(["NFC", "NFD"])
        self.minus = "-" if self.encoding == "cp1252" else self.minus

    def spell(self, number, decimals):
        text = (
            self.rng.choice([repr(number), f"{number:.17e}"])
            if decimals is None
            else f"{number:,.{decimals}f}"
        )
        text = text.translate({ord(","): self.thousands, ord("."): self.mark})
        return self.minus + text[1:] if text[0] == "-" else text

    def save(self, path, rows):
        """Returns the options that its source needs."""
        rng, has_empty_cells = self.rng, self.delimiter != " "
        if rng.random() < 0.3:
            index = rng.choice(["Id", "Unnamed: 0", *[""] * has_empty_cells])
            rows = [[index if i == 0 else str(i), *row] for i, row in enumerate(rows)]
        rows = [[f"{self.padding}{cell}{self.padding}" for cell in row] for row in rows]
        if has_empty_cells and rng.random() < 0.2:
            rows = [[*row, ""] for row in rows]
        for _ in range(rng.choice([0, 0, 3])):
            rows.insert(rng.randint(0, len(rows)), rng.choice([[], [""] * len(rows[-1]) * has_empty_cells]))
        rows = [[title] for title in rng.sample(TITLES, rng.choice([0, 0, 1, 3]))] + rows

        text = text_of(rows, delimiter=self.delimiter, quoting=self.quoting, lineterminator="\r\n")
        text = unicodedata.normalize(self.accents, text.replace("\r\n", self.line_end))
        contents = (text.rstrip("\r\n") if rng.random() < 0.2 else text).encode(self.encoding)
        path.write_bytes(gzip.compress(contents) if rng.random() < 0.2 else contents)
        return {} if self.encoding.startswith("utf-8") else {"encoding": self.encoding}


class Table:
    """Some number has a fraction that cannot be a group of thousands, so the decimal mark can be told."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.dialect = Dialect(rng)
        count, self.width = rng.choice([2, 5, 30, 130]), rng.randint(2, 7)
        self.names = rng.sample(NAMES, self.width)
        columns = [random_column(rng, count) for _ in self.names]
        columns[rng.randrange(self.width)] = [round(rng.gauss(0, 9), 2) for _ in range(count)], 2
        self.x = np.array([numbers for numbers, _ in columns], np.float32).T
        self.cells = [
            [self.dialect.spell(numbers[i], places) for numbers, places in columns] for i in range(count)
        ]


@pytest.mark.parametrize("seed", SEEDS)
def test_predict_reads_the_numbers_back(project, seed):
    """By their position, and by their names from a table with another order."""
    table = Table(seed)
    order = list(range(table.width))
    schema = {"format": 2, "inputs": table.names} if seed % 2 else None
    if schema:
        table.rng.shuffle(order)
    options = table.dialect.save(
        project.folder / "table", [[row[i] for i in order] for row in [table.names, *table.cells]]
    )
    settings = [f"input.{key}={value}" for key, value in options.items()]
    np.testing.assert_array_equal(inputs_of(project, "table", table.width, *settings, schema=schema), table.x)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_training_table_scores_as_its_arrays(project, seed):
    table = Table(-seed - 1)
    labels, at = table.rng.choice(LABELS), table.rng.randint(0, table.width)
    y = np.arange(len(table.x)) % 3
    rows = zip([table.names, *table.cells], ["kind", *(labels[each] for each in y)], strict=True)
    options = table.dialect.save(
        project.folder / "table", [[*row[:at], label, *row[at:]] for row, label in rows]
    )

    weight = np.random.default_rng(seed).normal(size=(3, table.width)) / (abs(table.x).max(0) + 1)
    tensors = {"layers.0.weight": weight.astype("f4"), "layers.0.bias": np.zeros(3, "f4")}
    save_file(tensors, project.folder / "random.safetensors")

    def score(source, **keys):
        data = json.dumps({"train": source, **keys})
        settings = f"--set=model.sizes=[{table.width}, 3]", f"--set=data={data}"
        return (
            project.command("evaluate", "job.yaml", "--weights", "random.safetensors", *settings)
            .finish()
            .stdout
        )

    source = {"csv": "table", "label": "kind", **options}
    assert score(source, table={"columns": "by_position"}) == score(project.source("", table.x, y))
