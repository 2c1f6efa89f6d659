"""transformers programs whose losses or ways of starting are out of the ordinary."""

import gc

import pytest
import torch
import transformers
import troupe.transformers
from frameworks import alone, assert_alike, plain
from looping import assert_no_step_lost
from test_transformers_trainer import language_model, make_trainer, outcome, texts
from torch.nn import functional as F
from transformers.trainer_utils import get_last_checkpoint


def by_token(outputs, labels):
    return F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


LOSSES = {
    "over sequences": lambda outputs, labels: (by_token(outputs, labels).sum(1) / (labels > 0).sum(1)).mean(),
    "over tokens and sequences": lambda outputs, labels: outputs.loss + outputs.logits[:, 0].square().mean(),
    "over selected tokens": lambda outputs, labels: (
        by_token(outputs, labels)[labels[:, 1:] > 0].sqrt().mean()
    ),
    "with class weights": lambda outputs, labels: F.cross_entropy(
        outputs.logits.transpose(1, 2), labels, torch.arange(31.0)
    ),
    "summed": lambda outputs, labels: F.cross_entropy(outputs.logits[:, 0], labels[:, 1], reduction="sum"),
}


def with_loss(setting, name, accumulation):
    class Own:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return LOSSES[name](model(**inputs), inputs["labels"])

    arguments = {"gradient_accumulation_steps": accumulation, "num_train_epochs": 1}
    arguments |= {} if name in LOSSES else {"label_smoothing_factor": 0.2}
    trainer = make_trainer(setting, language_model(), texts(50), arguments, mixin=name in LOSSES and Own)
    trainer.train()
    return trainer.model.state_dict(), [each["grad_norm"] for each in trainer.state.log_history[:-1]]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", [*LOSSES, "smoothed"])
def test_each_term_of_a_loss_is_weighed_by_what_it_counts(name, accumulation):
    given = {"name": name, "accumulation": accumulation}
    assert_alike(alone(with_loss, **given), plain(with_loss, **given), 1e-3)


def with_second_backward(setting, accumulation):
    """As in adversarial training, which logs the clean batch's loss."""

    class Own:
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            super().training_step(model, inputs | {"input_ids": inputs["input_ids"] // 2}, num_items_in_batch)
            return loss

    arguments = {"gradient_accumulation_steps": accumulation, "num_train_epochs": 1}
    trainer = make_trainer(setting, language_model(), texts(50), arguments, mixin=Own)
    trainer.train()
    return outcome(setting, trainer)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_loss_that_training_step_returns_is_logged(accumulation):
    given = {"accumulation": accumulation}
    assert_alike(alone(with_second_backward, **given), plain(with_second_backward, **given), 1e-3)


def from_last_checkpoint(setting):
    """As transformers' example scripts begin."""
    size = transformers.TrainingArguments("output", use_cpu=True).world_size * setting.scale
    arguments = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "warmup_steps": 2}
    arguments |= {"gradient_accumulation_steps": 6 // size, "num_train_epochs": 4}
    trainer = make_trainer(setting, language_model(), texts(50), arguments)
    trainer.train(get_last_checkpoint("output"))
    return outcome(setting, trainer)["weights"]


def test_a_program_that_looks_for_its_last_checkpoint_is_replaced_and_resumed(jobs):
    first = jobs.train(from_last_checkpoint, kills=["after a step"], trainer__max_steps=14)
    assert_no_step_lost(first)
    second = jobs.train(from_last_checkpoint, 3, "--resume", first.out)
    assert second.column("step") == list(range(15, 21))
    assert_alike(second.result, plain(from_last_checkpoint), 1e-3)


def translated(setting):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=31, dropout_rate=0, decoder_start_token_id=0, **sizes)
    arguments = transformers.Seq2SeqTrainingArguments(
        "output", per_device_train_batch_size=2 * setting.scale, use_cpu=True, predict_with_generate=True
    )
    rows = [{"input_ids": [i + 2, i + 3, 1], "labels": [i + 3, 1]} for i in range(14)]
    kind = transformers.Seq2SeqTrainer if setting.is_plain else troupe.transformers.Seq2SeqTrainer
    trainer = kind(transformers.T5ForConditionalGeneration(config), arguments, None, rows, **setting.keys)
    trainer.train()
    return trainer.model.state_dict(), trainer.predict(rows, max_length=4).predictions


def test_the_seq2seq_trainer_generates():
    assert_alike(alone(translated), plain(translated), 1e-3)


def test_a_training_that_failed_leaves_the_generators_alone():
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyError

    with pytest.raises(KeyError):
        alone(
            lambda setting: make_trainer(
                setting, language_model(), texts(9), {}, callbacks=[Failing()]
            ).train()
        )
    torch.manual_seed(5)
    gc.collect()
    assert torch.initial_seed() == 5
