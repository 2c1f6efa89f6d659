"""The stock callbacks that work with tensors, with the frameworks' models and trainers."""

import lightning as L
import pytest
import safetensors.torch
import torch
import transformers
from frameworks import assert_alike, plain
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning_cases import WITHOUT_WARNINGS, Simple, loaders, make_trainer, outcome
from looping import PlainLoop, Programs, assert_no_step_lost, kill_at
from test_transformers_trainer import language_model, texts
from test_transformers_trainer import make_trainer as make_transformers_trainer
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torch.utils.data import DataLoader, TensorDataset

pytestmark = WITHOUT_WARNINGS
PLUGINS = [{"plugin": "ema", "decay": 0.9}, "grad_norms"]


def norms_of(model):
    """In float64, since PyTorch's own sums of a large tensor's squares are off by more than the gradients."""
    return {f"grad_norm/{name}": each.grad.double().norm().item() for name, each in model.named_parameters()}


def logged_norms(run):
    steps = {}
    for event in run.events("metric"):
        if event["name"].startswith("grad_norm/"):
            steps.setdefault(event["step"], {})[event["name"]] = event["value"]
    return list(steps.values())


def tune_distilbert(make_loop, name=None):
    """With no name, a small one of the same form."""
    torch.manual_seed(0)
    kind, settings = (
        transformers.DistilBertForSequenceClassification,
        {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0},
    )
    small = transformers.DistilBertConfig(
        vocab_size=999, dim=16, hidden_dim=32, n_heads=2, n_layers=2, **settings
    )
    model = kind.from_pretrained(name, **settings) if name else kind(small)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    loader = DataLoader(TensorDataset(torch.randint(1, 999, (24, 12)), torch.randint(2, (24,))), 2)
    norms = []
    loop = make_loop(model, optimizer, loader, callbacks=["grad_norms"])
    for step in loop.steps():
        kill_at(loop, 2)
        for tokens, labels in step:
            step.backward(model(tokens, labels=labels).loss)
        norms += [norms_of(model)] if isinstance(loop, PlainLoop) else []
        optimizer.step()
        optimizer.zero_grad()
    return norms


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize(
    "name", [None, pytest.param("distilbert/distilbert-base-uncased", marks=pytest.mark.slow)]
)
def test_grad_norms_of_distilbert_are_pytorchs(project, python_with_frameworks, name, stage):
    expected = tune_distilbert(lambda *given, **_: PlainLoop(*given, batches_per_step=3), name)
    programs = Programs(project, python_with_frameworks)
    run = programs.train(
        tune_distilbert, "3", given={"name": name}, kills=["worker"], trainer__zero_stage=stage
    )
    assert len(expected) == 4 and max(map(len, expected[0])) > 63
    for found, wanted in zip(logged_norms(run), expected, strict=True):
        assert found == pytest.approx(wanted, rel=1e-4, abs=1e-7)


class Norms(L.Callback):
    def __init__(self):
        self.steps = []

    def on_after_backward(self, trainer, module):
        self.steps.append(norms_of(module))


def with_lightning(setting):
    norms, module = Norms(), Simple(setting)
    own = [WeightAveraging(avg_fn=get_ema_avg_fn(0.9)), norms] if setting.is_plain else []
    setting.keys = {"callbacks": PLUGINS}
    trainer = make_trainer(setting, max_epochs=3, callbacks=own)
    trainer.fit(module, *loaders(setting))
    return outcome(setting, trainer) | {
        "norms": norms.steps,
        "val_loss": trainer.callback_metrics["val_loss"],
    }


def with_checkpoint(setting):
    setting.keys = {"callbacks": PLUGINS}
    saver = ModelCheckpoint("saved", save_on_train_epoch_end=False)
    trainer = make_trainer(setting, max_epochs=2, callbacks=[saver], enable_checkpointing=True)
    trainer.fit(Simple(setting), *loaders(setting))
    return outcome(setting, trainer) | {"saved": torch.load(saver.best_model_path)["state_dict"]}


def test_under_lightning_they_match_its_own_callbacks(jobs):
    run, expected = jobs.train(with_lightning, "3", kills=["in a pass"]), plain(with_lightning)
    assert_no_step_lost(run)
    assert_alike(safetensors.torch.load_file(run.out / "ema.safetensors"), expected["weights"])
    assert_alike(run.result["val_loss"], expected["val_loss"])
    assert_alike(logged_norms(run), expected["norms"])


def test_lightnings_checkpoints_have_the_trained_weights(jobs):
    run = jobs.train(with_checkpoint, "2")
    assert_alike(run.result["saved"], run.result["weights"])


class Reference(transformers.TrainerCallback):
    def __init__(self, model):
        self.averaged, self.norms = AveragedModel(model, avg_fn=get_ema_avg_fn(0.9)), []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norms.append(norms_of(model))

    def on_optimizer_step(self, args, state, control, model, **_):
        self.averaged.update_parameters(model)


def with_transformers(setting):
    model = language_model()
    callbacks = [reference := Reference(model)] if setting.is_plain else PLUGINS
    arguments = {"eval_strategy": "epoch", "max_grad_norm": 0, "save_strategy": "epoch"}
    trainer = make_transformers_trainer(
        setting, model, texts(18), arguments, callbacks=callbacks, eval_dataset=texts(6, 50)
    )
    trainer.train()
    setting.is_main = trainer.is_world_process_zero()
    result = {"weights": {name: each.clone() for name, each in model.state_dict().items()}}
    if not setting.is_plain:
        last = f"{trainer.args.output_dir}/checkpoint-{trainer.state.global_step}/model.safetensors"
        return result | {"saved": safetensors.torch.load_file(last)}
    model.load_state_dict(average := reference.averaged.module.state_dict())
    return result | {
        "average": average,
        "norms": reference.norms,
        "val_loss": trainer.evaluate()["eval_loss"],
    }


def test_under_transformers_they_match_torch(jobs):
    run, expected = jobs.train(with_transformers, "3", kills=["in evaluation"]), plain(with_transformers)
    assert_no_step_lost(run)
    assert_alike(run.result["weights"], expected["weights"])
    assert_alike(run.result["saved"], {name: expected["weights"][name] for name in run.result["saved"]})
    assert_alike(safetensors.torch.load_file(run.out / "ema.safetensors"), expected["average"])
    assert_alike(run.column("val_loss", "validation")[-1], expected["val_loss"])
    assert_alike(logged_norms(run), expected["norms"])
