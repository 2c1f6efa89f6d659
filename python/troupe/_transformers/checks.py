"""What troupe needs of transformers, and of the program's arguments and callbacks."""

import inspect
from typing import Any

import transformers

from .._framework.inspection import check_signature, require_attributes
from ..errors import Refused

# All that troupe uses of the Trainer beyond its public interface.
PRIVATE = (
    *("_inner_training_loop", "_init_training_state", "_prepare_for_training", "_run_epoch"),
    *("_finalize_training", "_wrap_model"),
    *("_get_num_items_in_batch", "_loss_shifts_labels", "_track_num_input_tokens", "_get_learning_rate"),
    *("_clip_grad_norm", "_get_grad_norm", "_maybe_log_save_evaluate", "_evaluate"),
    *("_save_checkpoint", "_load_best_model", "args._setup_devices", "args._n_gpu"),
    "accelerator.gradient_state._set_sync_gradients",
)
UNSUPPORTED = {
    "deepspeed": "troupe partitions the optimizer itself",
    "fsdp": "troupe partitions the optimizer itself",
    "parallelism_config": "each worker holds the whole model",
    "auto_find_batch_size": "the workers must agree on the batch size",
    "enable_jit_checkpoint": "troupe takes a checkpoint at SIGTERM itself",
}
SIGNATURE = "(self, args, state, control, **kwargs)"
KEYWORDS = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")
EXTRAS = {"on_log": "logs", "on_evaluate": "metrics", "on_predict": "metrics"}


def check_arguments(args: Any) -> None:
    for name, why in UNSUPPORTED.items():
        if getattr(args, name, None):
            raise Refused(f"TrainingArguments: leave out {name}, since {why}")
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        raise Refused("TrainingArguments: batch_rebalance deals batches by rank; use group_by_length")


def check_version(trainer: Any) -> None:
    plain = object.__new__(transformers.Trainer)  # which lacks the methods that troupe overrides with
    vars(plain).update(vars(trainer))
    require_attributes(f"transformers {transformers.__version__}", plain, PRIVATE)


def check_callbacks(callbacks: list[Any]) -> None:
    hooks = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]
    for callback in callbacks:
        for name in hooks:
            if inspect.isroutine(method := getattr(callback, name, None)):
                keywords = dict.fromkeys([*KEYWORDS, *([EXTRAS[name]] if name in EXTRAS else [])])
                title = f"callback {type(callback).__name__}: hook {name}"
                check_signature(title, method, SIGNATURE, "args", "state", "control", **keywords)
