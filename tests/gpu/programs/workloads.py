"""Small models and their data, with what makes a step wait for the GPU unless care is taken."""

import torch
from gpu_place import DEVICE, IS_EMULATED
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

BATCH = 4  # of one worker


def samples(count):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[:, :3].argmax(1))


class Network(nn.Module):
    """Its sizes are odd, so that the engine's gradients are not aligned. It has a large constant buffer."""

    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 17), norm(17), nn.Tanh(), nn.Linear(17, 3))
        self.register_buffer("mask", torch.ones(256, 256).tril())

    def forward(self, x):
        return self.layers(x * self.mask[5, :6])


class Steps:
    """The methods of a LightningModule, which logs and keeps tensors."""

    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.network = Network(norm)

    def on_train_start(self):
        self.temperature = torch.ones(3, device=self.network.mask.device)

    def training_step(self, batch, batch_idx):
        scores = self.network(batch[0]) / self.temperature
        loss = F.cross_entropy(scores, batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("accuracy", (scores.argmax(1) == batch[1]).float().mean(), on_step=False, on_epoch=True)
        self.latest_loss = loss.detach()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4, fused=True)


class Module(Steps, nn.Module):
    pass


def lightning_module(**options):
    import lightning

    return type("Lit", (Steps, lightning.LightningModule), {})(**options)


def lightning_trainer(strategy=None, on_cpu=IS_EMULATED, **options):
    import lightning

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options |= {"accelerator": "cpu"} if on_cpu else {"accelerator": "cuda", "devices": 1}
    return lightning.Trainer(strategy=strategy or "auto", **dict.fromkeys(quiet, False), **options)


def texts(count):
    return [
        [(index + at * (1 + index % 3)) % 30 + 1 for at in range(3 + index * 7 % 11)]
        for index in range(count)
    ]


def pad(rows):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return {"input_ids": tokens, "labels": tokens.where(tokens > 0, -100)}


def transformers_trainer(kind, batch, steps, **changes):
    """Of a small Llama, on texts of different lengths."""
    import transformers

    class Arguments(transformers.TrainingArguments):
        @property
        def device(self):
            real = super().device  # which also sets up accelerate
            return DEVICE if IS_EMULATED and kind is not transformers.Trainer else real

    torch.manual_seed(0)
    sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    options = {"learning_rate": 3e-3, "adam_epsilon": 1e-4, "save_strategy": "no", "logging_strategy": "no"}
    options |= {"disable_tqdm": True, "report_to": [], "use_cpu": IS_EMULATED, "max_steps": steps}
    arguments = Arguments("output", per_device_train_batch_size=batch, **options | changes)
    return kind(model, arguments, pad, texts(300))
