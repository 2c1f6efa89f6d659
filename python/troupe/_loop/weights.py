"""Files of weights, in the format of model.safetensors."""

import safetensors.torch
import torch


def weights_file_of(tensors: dict[str, torch.Tensor]) -> bytes:
    """safetensors writes metadata in a random order, and the same weights must give the same bytes."""
    contents = safetensors.torch.save(tensors, {"format": "pt", "troupe_format": "1"})
    return contents.replace(b'{"troupe_format":"1","format":"pt"}', b'{"format":"pt","troupe_format":"1"}', 1)
