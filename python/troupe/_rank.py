"""This process's rank in its latest Loop, or 0. A framework hides the group from torch.distributed."""

latest = 0
