"""Notes who makes the host wait for the GPU, over some of a process's optimizer steps."""

import functools
import os
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import troupe
from gpu_place import IS_EMULATED, report
from torch.optim.optimizer import register_optimizer_step_post_hook

FIRST_STEP, LAST_STEP = 3, 7  # the waits between the ends of these count
PASSED_OVER = (str(Path(torch.__file__).parent), warnings.__file__, __file__, "<")
TROUPE = str(Path(troupe.__file__).parent)


class Meter:
    def __init__(self):
        self.steps, self.waits = 0, {"troupe": Counter(), "others": Counter()}

    def note(self):
        """It is the doing of the innermost caller that is not PyTorch."""
        if FIRST_STEP <= self.steps < LAST_STEP:
            callers = (
                each for each in reversed(traceback.extract_stack()) if "emulated_gpu" not in each.filename
            )
            caller = next(each for each in callers if not each.filename.startswith(PASSED_OVER))
            who = "troupe" if caller.filename.startswith(TROUPE) else "others"
            self.waits[who][f"{Path(caller.filename).name}:{caller.name}"] += 1 / (LAST_STEP - FIRST_STEP)

    def show_warning(self, message, *_):
        if "called a synchronizing" in str(message):
            self.note()

    def after_step(self, *_):
        self.steps += 1
        if self.steps == FIRST_STEP and not IS_EMULATED:
            warnings.simplefilter("always")
            warnings.showwarning = self.show_warning
            torch.cuda.set_sync_debug_mode("warn")
        if self.steps == LAST_STEP:
            report(f"waits-{os.getpid()}", self.waits)


@functools.cache
def start():
    meter = Meter()
    register_optimizer_step_post_hook(meter.after_step)
    if IS_EMULATED:
        sys.modules["emulated_gpu"].on_wait.append(meter.note)
