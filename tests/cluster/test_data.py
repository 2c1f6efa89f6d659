"""Data and weights as other tools write them, and what is said of bad ones."""

import gzip
import json
import lzma
import os
import struct

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file


def idx(array, code):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def whole_numbers(project):
    """Inputs that every type holds exactly, and the model that they train."""
    x = np.random.default_rng(2).integers(0, 100, (50, 2, 2))
    project.source("", x.astype(np.float32).reshape(50, 4), project.y)
    return x, project.train().model_bytes()


def test_npy_of_any_ordinary_kind_gives_one_result(project, whole_numbers):
    x, expected = whole_numbers
    for dtype, label in [("u1", "u1"), ("<f2", "<f8"), (">f4", ">i2"), ("<f8", "i1"), (">i8", "<u8")]:
        project.source("", x.astype(dtype), project.y.astype(label)[:, None])
        assert project.train().model_bytes() == expected, dtype

    project.source("", np.asfortranarray(x), project.y)
    assert project.train().model_bytes() == expected
    with open(project.folder / "x.npy", "wb") as file:
        np.lib.format.write_array(file, x, version=(3, 0))
    assert project.train().model_bytes() == expected


def test_idx_and_gzip_are_told_by_their_contents(project, whole_numbers):
    x, expected = whole_numbers
    (project.folder / "y.npy").write_bytes(gzip.compress((project.folder / "y.npy").read_bytes()))
    for contents in (idx(x.astype("u1"), 0x08), gzip.compress(idx(x.astype(">f4"), 0x0D))):
        (project.folder / "x.npy").write_bytes(contents)
        assert project.train().model_bytes() == expected


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_trains_as_its_arrays(project, save):
    save(project.folder / "both.npz", y=project.y, X=project.x)
    save(project.folder / "keras.npz", x_test=project.x[:9], x_train=project.x, y_train=project.y)
    save(project.folder / "one.npz", np.asfortranarray(project.x))
    keras = {"x": "keras.npz", "y": "keras.npz"}
    sources = [
        {"x": "both.npz", "y": "both.npz"},
        {**keras, "x_array": "x_train", "y_array": "y_train"},
        {"x": "one.npz", "y": "y.npy"},
    ]
    assert {project.train(data__train=each).model_bytes() for each in sources} == {
        project.train().model_bytes()
    }
    assert "has no array 'x'; set data.train.x_array" in project.refusal(data__train=keras)
    assert "has no array 'y'" in project.refusal(data__train={"x": "one.npz", "y": "one.npz"})
    assert "is not an NPZ file, so leave data.train.y_array out" in project.refusal(data__train__y_array="y")


def test_a_damaged_npz_is_refused(project):
    path = project.folder / "x.npz"
    np.savez(path, x=project.x)
    good = path.read_bytes()
    for damaged in good[:-30], good[:500] + bytes([good[500] ^ 1]) + good[501:]:
        path.write_bytes(damaged)
        assert "truncated or corrupt" in project.refusal(data__train__x="x.npz")


def test_nan_in_a_file_too_large_to_scan_gets_no_prediction(project):
    width = 1024
    run = project.train(
        model__sizes=[width, 3], data={"train": project.source("", np.eye(3, width), range(3))}
    )
    large = np.lib.format.open_memmap(
        project.folder / "large.npy", "w+", float, ((1 << 27) // width + 1, width)
    )
    large[5, 0] = np.nan  # the rest is a hole, which takes no room
    del large
    predicted = project.command("predict", run.out / "job.yaml", "--weights", run.out, "--input", "large.npy")
    assert "large.npy: sample 5 holds NaN" in predicted.finish(2).stderr and not predicted.stdout


def test_weights_of_a_later_release_or_in_another_format_are_named(project):
    weights = project.train().weights()
    save_file(weights, project.folder / "later.safetensors", {"troupe_format": "2"})
    assert "troupe_format '2', and this troupe reads up to 1" in project.refusal(
        model__weights="later.safetensors"
    )
    save_file(weights, project.folder / "table.safetensors", {"troupe_table": json.dumps({"format": 3})})
    assert "has the format 3, and this troupe reads up to 2" in project.refusal(
        model__weights="table.safetensors"
    )

    (project.folder / "old").mkdir()
    np.savez((project.folder / "old/pytorch_model.bin").open("wb"))
    assert "save them as safetensors" in project.refusal(model__weights="old")
    (project.folder / "old/model.safetensors").write_text("version https://git-lfs.example/spec/v1\n")
    assert "is a Git LFS pointer" in project.refusal(model__weights="old")


def test_a_list_of_sources_is_their_concatenation(project):
    cuts = [slice(0, 7), slice(7, 7), slice(7, 49), slice(49, 50)]
    sources = [project.source(f"{i}-", project.x[cut], project.y[cut]) for i, cut in enumerate(cuts)]
    assert project.train(data__train=sources).model_bytes() == project.train().model_bytes()


def test_inputs_are_normalised(project):
    expected = project.train(data__normalize={"mean": 3, "std": 4}).column("val_loss", "validation")
    project.source("", (project.x - 3) / 4, project.y)
    project.source("val-", (project.x[:20] - 3) / 4, project.y[:20])
    assert project.train().column("val_loss", "validation") == expected


def with_value(array, index, value):
    array = array.astype(np.float64)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x[:, :3], y), "x.npy: its shape [50, 3] gives 3 values a sample, but the model has 4"),
        (lambda x, y: (x[:49], y), "x.npy has 49 samples, but"),
        (lambda x, y: (x[:0], y[:0]), "x.npy has no samples"),
        (lambda x, y: (x, with_value(y, 41, 3)), "y.npy: sample 41 has the label 3, out of range"),
        (lambda x, y: (x, with_value(y, 0, -1)), "y.npy: sample 0 has the label -1"),
        (lambda x, y: (x, with_value(y, 5, 0.5)), "y.npy: sample 5 has the label 0.5"),
        (lambda x, y: (x, np.eye(3)[y]), "y.npy: its shape [50, 3] gives 3 values a sample, but the loss"),
        (lambda x, y: (with_value(x, (17, 2), np.nan), y), "x.npy: sample 17 holds NaN"),
        (lambda x, y: (with_value(x, (9, 0), 1e300), y), "x.npy: sample 9 holds NaN or an infinite"),
        (lambda x, y: (x, y.astype(str)), "y.npy: holds '<U21'"),
    ],
)
def test_data_that_does_not_fit_is_refused(project, change, message):
    project.source("", *change(project.x, project.y))
    refusal = project.refusal()
    assert message in refusal
    assert refusal.startswith("job.yaml:5: data.train")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, good: None, "No such file"),
        (lambda path, good: path.mkdir(), "is a folder"),
        (lambda path, good: os.mkfifo(path), "is not a regular file"),
        (lambda path, good: path.write_bytes(b""), "the file is empty"),
        (lambda path, good: path.write_bytes(good[:-1]), "truncated"),
        (lambda path, good: path.write_bytes(gzip.compress(good[:-4])), "truncated"),
        (lambda path, good: path.write_bytes(gzip.compress(good)[:-9]), "the gzip stream is truncated"),
        (lambda path, good: path.write_text("1,2,3,4\n"), "not an NPY, NPZ or IDX file"),
        (lambda path, good: path.write_bytes(lzma.compress(good)), "is compressed with xz; unpack it"),
    ],
)
def test_a_damaged_file_is_named(project, damage, message):
    path = project.folder / "val-x.npy"
    good = path.read_bytes()
    path.unlink()
    damage(path, good)
    assert f"job.yaml:6: data.val.x: {path}: {message}" in project.refusal()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_weights_go_in_and_come_out(project, dtype):
    trained = project.train(model__sizes=[4, 700, 600, 3])  # more than one chunk
    with safe_open(trained.out / "model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt", "troupe_format": "1"}
    weights = {name: values.astype(dtype) for name, values in trained.weights().items()}
    save_file(weights, project.folder / "w.safetensors")

    job = {"model__sizes": [4, 700, 600, 3], "model__weights": "w.safetensors", "optimizer__lr": 0}
    found = project.train(workers=3, **job).weights()
    assert found.keys() == weights.keys()
    for name, values in weights.items():
        np.testing.assert_allclose(found[name], values.astype(np.float32), rtol=0, atol=0, strict=True)


def test_weights_of_another_model_are_refused_tensor_by_tensor(project):
    weights = project.train().weights()
    weights["layers.0.weight"] = weights["layers.0.weight"].T.copy()
    weights["layers.0.bias"] = np.full(9, np.nan, np.float32)
    weights["head.bias"] = weights.pop("layers.1.bias")
    path = project.folder / "w.safetensors"
    save_file(weights, path)

    refusal = project.refusal(model__weights="w.safetensors")
    assert (
        "w.safetensors: tensor 'layers.0.weight' has the shape [4, 9], but the model needs [9, 4]" in refusal
    )
    assert "tensor 'layers.0.bias' holds NaN" in refusal
    assert "tensor 'layers.1.bias' is missing" in refusal
    assert "tensor 'head.bias' is not one of the model's" in refusal

    path.write_bytes(path.read_bytes()[:-3])
    assert "truncated" in project.refusal(model__weights="w.safetensors")
