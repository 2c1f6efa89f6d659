"""What the tests of tables share."""

import csv
import io
import json

import numpy as np
from safetensors.numpy import save_file


def text_of(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def write(project, rows, name="table.csv", **dialect):
    (project.folder / name).write_text(text_of(rows, **dialect))
    return name


def german(value, decimals=2):
    return f"{value:,.{decimals}f}".translate(str.maketrans(",.", ".,"))


def job(inputs, classes=3, table=None, **source):
    """The settings that train on table.csv, whose label is `kind`."""
    data = {"train": {"csv": "table.csv", "label": "kind", **source}, "table": table}
    return {"workers": 1, "device": "cpu", "model__sizes": [inputs, 9, classes], "data": data}


def tensors_of(run):
    return {name: values.tobytes() for name, values in run.weights().items()}


def schema_of(run):
    return json.loads((run.out / "table.json").read_text())


def predict(project, run, name, *settings, weights=None, status=0):
    """The rows of its answer, or its refusal."""
    flags = "--weights", weights or run.out, "--input", name, *(f"--set={each}" for each in settings)
    done = project.command("predict", run.out / "job.yaml", *flags).finish(status)
    return done.stderr if status else list(csv.DictReader(io.StringIO(done.stdout)))


def inputs_of(project, name, width, *settings, schema=None, status=0):
    """What the model gets for each row of a table, as one that gives it back shows. Or the refusal."""
    identity = {"layers.0.weight": np.eye(width, dtype="f4"), "layers.0.bias": np.zeros(width, "f4")}
    metadata = schema and {"troupe_table": json.dumps({**schema, "classes": {}})}
    save_file(identity, project.folder / "identity.safetensors", metadata)
    model = f"model={{plugin: mlp, sizes: [{width}, {width}], loss: mse}}"
    flags = (
        "--weights",
        "identity.safetensors",
        "--input",
        name,
        *(f"--set={each}" for each in (model, *settings)),
    )
    done = project.command("predict", "job.yaml", *flags).finish(status)
    if status:
        return done.stderr
    return np.loadtxt(io.StringIO(done.stdout), np.float32, delimiter=",", skiprows=1, ndmin=2)
