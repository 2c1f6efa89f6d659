"""troupe.transformers.Trainer, beside transformers' own in one process."""

import json
import os
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import troupe.transformers
from frameworks import Setting, assert_alike, plain, scalars_in
from looping import assert_no_step_lost, assert_same_bits
from torch import nn

SIZES = {
    "vocab_size": 31,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
TIMES = ("runtime", "per_second", "flos", "preparation_time")


def texts(count, first=0):
    return [
        {"input_ids": ((np.arange(2 + i * 7 % 13) * (1 + i % 3) + i) % 30 + 1).tolist()}
        for i in range(first, first + count)
    ]


def pad(rows):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens.where(tokens > 0, -100)}


def language_model(**changes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | changes))


class Disturbance(transformers.TrainerCallback):
    """Kills rank 0 at the places that the test has named, once step 4 has come. It also counts its calls."""

    def __init__(self, setting):
        self.steps, self.substeps, self.trainer = [], 0, None
        self.act = lambda place, state: setting.kill(
            place, state.is_world_process_zero and state.global_step >= 4
        )
        self._pace = setting.pace

    def on_step_begin(self, args, state, control, **_):
        self.steps.append(state.global_step)

    def on_substep_end(self, args, state, control, **_):
        self.substeps += 1

    def on_step_end(self, args, state, control, **_):
        self.act("after a step", state)
        self._pace(getattr(self.trainer, "loop", None))

    def on_prediction_step(self, args, state, control, **_):
        self.act("in evaluation", state)

    def on_evaluate(self, args, state, control, **_):
        self.act("before a checkpoint", state)

    def on_train_end(self, args, state, control, **_):
        self.act("after training", state)


def make_trainer(setting, model, train, arguments, collate=pad, mixin=None, callbacks=(), **options):
    defaults = {"num_train_epochs": 3, "learning_rate": 3e-3, "adam_epsilon": 1e-4, "save_strategy": "no"}
    defaults |= {"disable_tqdm": True, "logging_steps": 1, "per_device_eval_batch_size": 3}
    arguments = transformers.TrainingArguments(
        "output", use_cpu=True, per_device_train_batch_size=2 * setting.scale, **defaults | arguments
    )
    kind = transformers.Trainer if setting.is_plain else troupe.transformers.Trainer
    kind = type("Mine", (mixin, kind), {}) if mixin else kind
    disturbance = Disturbance(setting)
    trainer = disturbance.trainer = kind(
        model, arguments, collate, train, callbacks=[disturbance, *callbacks], **setting.keys | options
    )
    model.register_forward_pre_hook(
        lambda module, _: disturbance.act("in a pass", trainer.state) if module.training else None
    )
    return trainer


def timeless(logs):
    return {name: each for name, each in logs.items() if not any(time in name for time in TIMES)}


def outcome(setting, trainer, **more):
    setting.is_main = trainer.is_world_process_zero()
    disturbance = next(each for each in trainer.callback_handler.callbacks if isinstance(each, Disturbance))
    history = [timeless(each) for each in trainer.state.log_history]
    return {
        "weights": trainer.model.state_dict(),
        "history": history,
        "calls": [disturbance.steps, disturbance.substeps],
        **more,
    }


def accuracy(prediction):
    is_counted = prediction.label_ids[:, 1:] != -100
    return {"accuracy": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:])[is_counted].mean()}


def thorough(setting):
    arguments = {
        "gradient_accumulation_steps": 2,
        "warmup_steps": 3,
        "num_train_epochs": 6,
        "learning_rate": 0.03,
    }
    arguments |= {
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_strategy": "steps",
        "save_steps": 4,
        "save_total_limit": 2,
    }
    arguments |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    arguments |= {
        "report_to": "tensorboard",
        "disable_tqdm": False,
        "include_num_input_tokens_seen": "non_padding",
    }
    trainer = make_trainer(
        setting,
        language_model(),
        texts(50),
        arguments,
        eval_dataset=texts(80, 50),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        callbacks=[transformers.EarlyStoppingCallback(4)],
    )
    trainer.train()
    trainer.save_model("final")
    prediction = trainer.predict(texts(10, 7))
    result = outcome(setting, trainer, predicted=prediction.predictions, metrics=timeless(prediction.metrics))
    if setting.is_main:
        best, (board,) = trainer.state.best_model_checkpoint, Path("output/runs").iterdir()
        result["best"] = (
            best,
            torch.load(f"{best}/optimizer.pt")["state"],
            sorted(each.name for each in Path("output").iterdir()),
        )
        result["loaded"] = transformers.AutoModelForCausalLM.from_pretrained("final").state_dict()
        result["board"] = timeless(scalars_in(board))
        result["stored"] = json.loads(Path(best, "trainer_state.json").read_text())["stateful_callbacks"]
    return result


@pytest.mark.matrix
@pytest.mark.parametrize("place", ["in a pass", "after a step", "in evaluation", "before a checkpoint"])
@pytest.mark.parametrize("workers", ["1:3", 3])
def test_most_of_the_trainer_goes_on_when_rank_0_is_killed(jobs, place, workers):
    run = jobs.check(thorough, workers, kills=[place], tolerance=2e-3)
    assert_no_step_lost(run)
    assert run.column("step")[-1] == 20, "it must stop early"
    assert run.column("world_size")[-1] == 3
    assert "20/30" in run.stderr, "the new rank 0 shows no progress"


def test_rank_0_may_move_to_another_machine(jobs, cluster):
    files, expected = jobs.on_machines(cluster, thorough, "after a step"), plain(thorough)
    result = torch.load(files / "result.pt", weights_only=False)
    assert_alike(result["loaded"], expected["loaded"], 2e-3)

    (board,) = (files / "output/runs").iterdir()
    assert_alike(timeless(scalars_in(board)), expected["board"], 2e-3)
    assert all((files / "output" / each).exists() for each in expected["best"][2])


def simple(setting, checkpoint=None, dropout=0.0, **arguments):
    trainer = make_trainer(
        setting, language_model(attention_dropout=dropout), texts(50), arguments, eval_dataset=texts(7, 50)
    )
    trainer.train(checkpoint)
    return outcome(setting, trainer)


def test_exact_mode_ends_with_the_same_bits_after_kills(jobs):
    given = {
        "dropout": 0.3,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "epoch",
        "num_train_epochs": 4,
    }
    calm, storm = (
        jobs.train(simple, given=given, kills=kills, trainer__exact=True)
        for kills in ([], ["in a pass", "in evaluation"])
    )
    assert_same_bits(storm.result["weights"], calm.result["weights"])


def test_the_end_is_run_again_if_rank_0_is_lost_after_training(jobs):
    assert jobs.check(simple, kills=["after training"], tolerance=1e-3).column("step") == list(range(1, 28))


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        (
            {"dataloader_drop_last": True, "gradient_accumulation_steps": 3, "num_train_epochs": 4},
            {"trainer__zero_stage": 2},
        ),
        (
            {
                "max_steps": 14,
                "eval_on_start": True,
                "label_smoothing_factor": 0.1,
                "dataloader_num_workers": 1,
            },
            {"trainer__zero_stage": 3},
        ),
    ],
    ids=["drop_last", "max_steps"],
)
def test_the_arguments_count(jobs, given, settings):
    assert_no_step_lost(jobs.check(simple, given=given, kills=["in a pass"], tolerance=1e-3, **settings))


@pytest.mark.parametrize("step", [9, 13], ids=["at an epoch's end", "inside one"])
def test_resume_from_checkpoint_goes_both_ways(jobs, tmp_path, step):
    given = {"save_strategy": "steps", "save_steps": step}
    whole = jobs.check(simple, given=given, tolerance=1e-3).result["weights"]
    ours, theirs = (str(tmp_path / each / f"output/checkpoint-{step}") for each in ("", "plain"))
    assert_alike(plain(simple, checkpoint=ours)["weights"], whole, 1e-3)
    assert_alike(
        jobs.train(simple, given={"checkpoint": theirs}, kills=["in a pass"]).result["weights"], whole, 1e-3
    )


def test_a_job_resumes_on_other_workers(jobs):
    first = jobs.train(simple, trainer__max_steps=12)
    second = jobs.train(simple, 2, "--resume", first.out)
    assert second.column("step") == list(range(13, 28))
    assert_alike(second.result["weights"], plain(simple)["weights"], 1e-3)


def with_adapters(setting):
    base = language_model()
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    )
    arguments = {
        "gradient_checkpointing": True,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
    }
    trainer = make_trainer(setting, model, texts(50), arguments, eval_dataset=texts(7, 50))
    trainer.train()
    trainer.save_model("adapter")
    result = outcome(setting, trainer, is_recomputed=base.model.layers[0].gradient_checkpointing)
    return result | {
        "loaded": peft.PeftModel.from_pretrained(language_model(), "adapter").state_dict()
        if setting.is_main
        else None
    }


def test_adapters_with_gradient_checkpointing(jobs):
    result = jobs.check(with_adapters, kills=["after a step"], tolerance=1e-3).result
    assert result["is_recomputed"] and any(
        "lora_B" in name and each.any() for name, each in result["loaded"].items()
    )


def streamed(setting):
    train, held_out = (
        datasets.Dataset.from_list(each).to_iterable_dataset() for each in (texts(50), texts(7, 50))
    )
    arguments = {"max_steps": 14, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 5}
    arguments |= {"accelerator_config": {"dispatch_batches": False}}
    trainer = make_trainer(
        setting, language_model(), train.shuffle(seed=1, buffer_size=8), arguments, eval_dataset=held_out
    )
    trainer.train()
    return outcome(setting, trainer)


def packed(setting):
    collate = transformers.DataCollatorWithFlattening()
    trainer = make_trainer(
        setting, language_model(use_cache=False), texts(50), {"gradient_accumulation_steps": 2}, collate
    )
    trainer.train()
    return outcome(setting, trainer)


class Weighted:
    """A subclass with a loss of its own, as users write them."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = nn.functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 5.0]))
        if model.training:
            self.log({"mean_score": outputs.logits.mean().item()})
        return (loss, outputs) if return_outputs else loss


def classified(setting, is_weighted):
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **SIZES)
    rows = [each | {"label": len(each["input_ids"]) % 3 // 2} for each in texts(50)]

    def collate(rows):
        return pad(rows) | {"labels": torch.tensor([row["label"] for row in rows])}

    arguments = {"gradient_accumulation_steps": 1 if is_weighted else 2, "remove_unused_columns": False}
    trainer = make_trainer(
        setting,
        transformers.BertForSequenceClassification(config),
        rows,
        arguments,
        collate,
        Weighted if is_weighted else None,
    )
    trainer.train()
    return outcome(setting, trainer)


@pytest.mark.parametrize(
    ("function", "given"),
    [(streamed, {}), (packed, {}), (classified, {"is_weighted": False}), (classified, {"is_weighted": True})],
    ids=["streamed", "packed", "classes", "a loss of its own"],
)
def test_data_and_losses_of_other_kinds(jobs, function, given):
    assert_no_step_lost(jobs.check(function, given=given, kills=["in a pass"], tolerance=1e-3))


def test_with_no_launcher_it_trains_in_this_process():
    setting = Setting(is_plain=False)
    trainer = make_trainer(
        setting, language_model(), texts(50), {}, batches_per_step=3, callbacks=["csv_logger"], out="out"
    )
    trainer.train()
    trainer.loop.close()
    assert_alike(outcome(setting, trainer), plain(simple), 1e-3)
    assert os.path.exists("out/metrics.csv")


class Outdated(transformers.TrainerCallback):
    def on_epoch_end(self, args, state, control):
        pass


@pytest.mark.parametrize(
    ("arguments", "options", "named"),
    [
        ({}, {"callbacks": [Outdated()]}, r"Outdated: hook on_epoch_end: expected .*\*\*kwargs\), found"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({}, {"workers": 2}, "troupe run -n 2"),
    ],
)
def test_what_would_go_wrong_is_refused_by_name(arguments, options, named):
    with pytest.raises(troupe.Refused, match=named):
        make_trainer(Setting(is_plain=False), language_model(), texts(9), arguments, **options).train()


def test_a_transformers_that_lacks_what_troupe_needs_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(
        troupe.Refused, match=f"transformers {transformers.__version__} has no Trainer._run_epoch"
    ):
        make_trainer(Setting(is_plain=False), language_model(), texts(9), {})
