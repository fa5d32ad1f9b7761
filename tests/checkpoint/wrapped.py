"""A tiny DeepSeek-V3 in the layout of Kimi K2.5, with a vision tower and a prediction layer."""

import functools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from support.families import reference_model

SPARE_SHARDS = ("vision.safetensors", "prediction.safetensors")


@functools.cache
def text_model():
    """transformers' model, and its config and tensors as they are saved."""
    with tempfile.TemporaryDirectory() as folder:
        (model := reference_model("deepseek_v3")).save_pretrained(folder)
        tensors = {k: t.clone() for k, t in load_file(Path(folder, "model.safetensors")).items()}
        return model, json.loads(Path(folder, "config.json").read_text()), tensors


def write_wrapped(folder, tensors=None, rename="language_model.{}".format, **outer):
    _, config, floats = text_model()
    text = {rename(name): tensor for name, tensor in (tensors or floats).items()}
    # What marks the prediction layer is in another shard than the rest of it.
    text["language_model.model.layers.3.input_layernorm.weight"] = torch.ones(64)
    text["mm_projector.pre_norm.weight"] = torch.ones(5)
    shards = {
        "text.safetensors": text,
        SPARE_SHARDS[0]: {"vision_tower.weight": torch.ones(2, 3)},
        SPARE_SHARDS[1]: {"language_model.model.layers.3.eh_proj.weight": torch.ones(64, 128)},
    }
    folder.mkdir()
    for name, held in shards.items():
        save_file(held, folder / name)
    places = {tensor: name for name, held in shards.items() for tensor in held}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    code = {"auto_map": {"AutoConfig": "configuration.Config"}}
    config = code | {
        "model_type": "kimi_k25",
        "architectures": ["KimiK25ForConditionalGeneration"],
        "tie_word_embeddings": False,
        "vision_config": {"patch_size": 14},
        "text_config": config | code | {"model_type": "kimi_k2", "num_nextn_predict_layers": 1},
    }
    (folder / "config.json").write_text(json.dumps(config | outer))
    return folder
