"""One of frameworks.py's programs, on the framework's own DDP or on troupe. Rank 0 writes its rate."""

import argparse
import json
import os
import time

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torch_models import CONTEXT, GPT, mlp
from torch_train import load_rows, load_split

DATA = "/usr/share/datasets/fashion-mnist"
WARMUP = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("framework", choices=["lightning", "transformers"])
parser.add_argument("model", choices=["mlp", "gpt"])
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--report", required=True, help="a folder")
args = parser.parse_args()

is_ours, times = "TROUPE_WORKER" in os.environ, []
batch = (64 if args.model == "mlp" else 8) // args.accumulation
torch.manual_seed(0)
torch.set_flush_denormal(True)
if not is_ours:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[int(os.environ["LOCAL_RANK"])]})


def with_lightning():
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp() if args.model == "mlp" else GPT()

        def training_step(self, batch):
            loss = F.cross_entropy(self.net(batch[0]), batch[1].flatten())
            self.log("train_loss", loss)
            return loss

        def on_before_optimizer_step(self, optimizer):
            times.append(time.perf_counter())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)

    if is_ours:
        import troupe.lightning

    trainer = lightning.Trainer(
        strategy=troupe.lightning.Strategy(every_steps=10**6)
        if is_ours
        else DDPStrategy(gradient_as_bucket_view=True),
        accelerator="cpu",
        devices=2,
        max_steps=args.steps,
        accumulate_grad_batches=args.accumulation,
        logger=lightning.pytorch.loggers.CSVLogger(args.report),
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    data = TensorDataset(*(load_split(DATA, "train") if args.model == "mlp" else load_rows(DATA)))
    trainer.fit(Module(), DataLoader(data, batch, shuffle=True, drop_last=True))
    return trainer.is_global_zero


def with_transformers():
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(time.perf_counter())

    if is_ours:
        import troupe.transformers

    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 4, "n_head": 4}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)
    )
    arguments = transformers.TrainingArguments(
        args.report,
        use_cpu=True,
        max_steps=args.steps,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=args.accumulation,
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    rows = [{"input_ids": row, "labels": row} for row in load_rows(DATA)[0][:10000].long()]
    kind, keys = (
        (troupe.transformers.Trainer, {"every_steps": 10**6}) if is_ours else (transformers.Trainer, {})
    )
    trainer = kind(model, arguments, train_dataset=rows, callbacks=[Clock()], **keys)
    trainer.train()
    return trainer.is_world_process_zero()


if with_lightning() if args.framework == "lightning" else with_transformers():
    with open(f"{args.report}/rate.json", "w") as file:
        json.dump((len(times) - 1 - WARMUP) / (times[-1] - times[WARMUP]), file)
    print("{}")
