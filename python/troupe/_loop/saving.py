"""loop.save and loop.save_model: files that some worker is sure to have written."""

import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .group import Group
from .weights import METADATA, Reader, Tensors, pieces_of_file

MODEL, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = "model-?????-of-?????.safetensors"


def on_main(operation: str, write: Callable[[], None], group: Group) -> list[bytearray]:
    """An operation with no answer. A vote that fails may have lost the writer, so it is written again."""
    while True:
        if group.rank == 0:
            write()
        if group.vote(operation, array("d")):
            return []


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    path = path.resolve()
    draft = path if path.is_char_device() else path.with_name(f".{path.name}.draft")  # /dev/null must stay
    yield draft
    if draft != path:
        draft.replace(path)


def write_value(value: Any, path: Path) -> None:
    with draft_of(path) as draft:
        torch.save(value, draft)


def state_of(models: Sequence[nn.Module]) -> Tensors:
    """A tied tensor is under its first name. Nothing is read yet."""
    found: dict[torch.Tensor, str] = {}
    for index, model in enumerate(models):
        for key, each in model.state_dict(
            prefix=f"{index}." if len(models) > 1 else "", keep_vars=True
        ).items():
            if torch.is_tensor(each):
                found.setdefault(each, key.replace("_orig_mod.", ""))
    return {name: each for each, name in found.items()}


def bytes_of_size(setting: int | str) -> int:
    """As a resolved job has it: a number, perhaps with K, M or G."""
    text = str(setting)
    return int(text) if text.isdigit() else int(text[:-1]) << 10 * (1 + "KMG".index(text[-1]))


def split_into_files(tensors: Tensors, limit: int) -> dict[str, Tensors]:
    """As in transformers, a tensor that is over the limit has a file of its own."""
    files: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, each in tensors.items():
        if files[-1] and size + each.nbytes > limit:
            files, size = [*files, {}], 0
        files[-1][name], size = each, size + each.nbytes
    if len(files) == 1:
        return {MODEL: files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": each for number, each in enumerate(files, 1)}


def write_model(tensors: Tensors, read: Reader, folder: Path, limit: int) -> None:
    """An earlier model stays until every new file is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    files = split_into_files(tensors, limit)
    drafts = {name: folder / f".{name}.draft" for name in files}
    for name, part in files.items():
        with drafts[name].open("wb") as file:
            file.writelines(pieces_of_file(part, read))

    if MODEL not in files:
        index = {
            "metadata": {"total_size": sum(each.nbytes for each in tensors.values())} | METADATA,
            "weight_map": {tensor: name for name, part in files.items() for tensor in part},
        }
        drafts[INDEX] = folder / f".{INDEX}.draft"
        drafts[INDEX].write_text(json.dumps(index, indent=2))

    for name, draft in drafts.items():
        draft.replace(folder / name)
    for earlier in folder / MODEL, folder / INDEX, *folder.glob(SHARDS):
        if earlier.name not in drafts:
            earlier.unlink(missing_ok=True)
