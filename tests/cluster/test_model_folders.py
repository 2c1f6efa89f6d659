"""Models as transformers saves them: their tensors, their shards and their configuration."""

import json
import shutil

import numpy as np
import pytest
from harness import GPT_CASE, Project
from safetensors.numpy import load_file, save_file

INDEX = "model.safetensors.index.json"
TENSORS = load_file(GPT_CASE / "init.safetensors")

# The fields of a published config.json, for this model.
CONFIG = {
    "activation_function": "gelu_new",
    "architectures": ["GPT2Model"],
    "attn_pdrop": 0.1,
    "bos_token_id": 1,
    "eos_token_id": [2, 3],
    "layer_norm_epsilon": 1e-05,
    "model_type": "gpt2",
    "n_ctx": 38,
    "n_embd": 24,
    "n_head": 3,
    "n_inner": None,
    "n_layer": 2,
    "n_positions": 38,
    "pad_token_id": 0,
    "reorder_and_upcast_attn": True,
    "task_specific_params": {"text-generation": {"do_sample": True}},
    "torch_dtype": "float16",
    "vocab_size": 61,
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("clean"))
    shutil.copytree(GPT_CASE, project.folder, dirs_exist_ok=True)
    return project.train(device="cpu")


def publish(project, tensors=TENSORS, shards=1, **fields):
    folder = project.folder / "published"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    places = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        part = {name: tensor for name, tensor in tensors.items() if places[name] == file}
        save_file(part, folder / (file if shards > 1 else "model.safetensors"), {"format": "pt"})
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def test_a_checkpoint_loads_as_it_is_published(gpt_project, clean):
    tensors = {name.removeprefix("transformer."): values for name, values in TENSORS.items()}
    tensors["lm_head.weight"] = tensors["wte.weight"].astype("f8")
    tensors["wpe.weight"] = np.concatenate([tensors["wpe.weight"]] * 2)
    tensors["h.0.attn.bias"] = np.ones((1, 1, 38, 38), bool)
    tensors["h.0.attn.masked_bias"] = np.array(-1e4, "f4")
    publish(gpt_project, tensors, activation_function="gelu_pytorch_tanh")
    assert gpt_project.train(model__weights="published").model_bytes() == clean.model_bytes()

    tensors["lm_head.weight"] += 1
    publish(gpt_project, tensors)
    assert "'lm_head.weight' differs from 'wte.weight'" in gpt_project.refusal(model__weights="published")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("activation_function", "relu"),
        ("activation_function", "gelu"),
        ("layer_norm_epsilon", 0.1),
        ("scale_attn_weights", False),
        ("scale_attn_by_inverse_layer_idx", True),
        ("tie_word_embeddings", False),
        ("is_causal", False),
        ("n_head", 4),
        ("num_attention_heads", 4),
        ("model_type", "imagegpt"),
        ("auto_map", {}),
    ],
)
def test_a_field_that_the_model_contradicts_is_refused(gpt_project, field, value):
    publish(gpt_project, **{field: value})
    message = f"config.json has {field} {json.dumps(value)}, and this model has"
    assert message in gpt_project.refusal(model__weights="published")
    assert message in gpt_project.command("evaluate", "job.yaml", "--weights", "published").finish(2).stderr


def test_a_config_that_cannot_be_read_is_refused(gpt_project):
    (publish(gpt_project) / "config.json").write_text('{\n"n_head": 4,\n')
    assert "config.json:3: not valid JSON" in gpt_project.refusal(model__weights="published")


def test_weights_that_were_copied_alone_still_know_their_heads(gpt_project, clean):
    shutil.copy(clean.out / "model.safetensors", gpt_project.folder / "alone.safetensors")
    assert "has n_head 3, and this model has 4" in gpt_project.refusal(
        model__weights="alone.safetensors", model__heads=4
    )


def assert_keeps_the_config(results):
    config = json.loads((results.out / "config.json").read_text())
    kept = "bos_token_id", "eos_token_id", "pad_token_id", "task_specific_params"
    assert {field: config[field] for field in kept} == {field: CONFIG[field] for field in kept}
    assert (config["n_positions"], config["attn_pdrop"], config["architectures"]) == (
        19,
        0,
        ["GPT2LMHeadModel"],
    )
    assert "torch_dtype" not in config
    assert (results.out / "generation_config.json").read_text() == '{"eos_token_id": 3}'


def test_shards_load_as_one_file_does_and_the_config_outlives_fine_tuning(gpt_project, cluster, clean):
    (publish(gpt_project, shards=3) / "generation_config.json").write_text('{"eos_token_id": 3}')
    cluster.add_node("a")
    for results in (
        gpt_project.train(model__weights="published"),
        cluster.submit(model__weights=f"published/{INDEX}").finish(),
    ):
        assert results.model_bytes() == clean.model_bytes()
        assert_keeps_the_config(results)


def test_shards_that_do_not_make_one_model_are_refused(gpt_project):
    folder = publish(gpt_project, shards=2)
    shutil.copy(folder / "model-0.safetensors", folder / "model-1.safetensors")
    assert "is in another shard too" in gpt_project.refusal(model__weights="published")
    (folder / "model-1.safetensors").unlink()
    assert "model-1.safetensors: No such file" in gpt_project.refusal(model__weights="published")
    (folder / INDEX).write_text('{"weight_map": {"wte.weight": "../init.safetensors"}}')
    assert "'wte.weight' is not given a file in its folder" in gpt_project.refusal(model__weights="published")
