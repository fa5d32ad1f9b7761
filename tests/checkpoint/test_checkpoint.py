"""qmoe.load and qmoe.save."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support.helpers import (
    FIXTURES,
    FLOAT_SCHEMES,
    SCHEMES,
    assert_same_model,
    edit_config,
    edit_tensors,
)
from support.tiny import reference_model, token_ids

import qmoe
from qmoe.checkpoint import _save
from qmoe.checkpoint._loader import Loader
from qmoe.layers import LinearWeightQuant, QuantEmbedding


@pytest.mark.filterwarnings("ignore:.* is hif8")
@pytest.mark.parametrize("scheme", [None, *SCHEMES, *FLOAT_SCHEMES])
def test_a_saved_folder_reloads_to_the_same_model(scheme, tiny_folder, tmp_path):
    model = qmoe.load(tiny_folder, scheme)
    qmoe.save(model, tmp_path)
    assert_same_model(qmoe.load(tmp_path), model)
    assert_same_model(qmoe.load(tmp_path, scheme), model)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (tmp_path / name).read_bytes() == (tiny_folder / name).read_bytes()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    "scheme", ["hif8", "w4a16-asym", "w8a8-asym", "nvfp4", "w4a8-table", "w2a8"]
)
def test_what_compressed_tensors_cannot_hold_is_saved_with_a_notice(scheme, tiny_folder, tmp_path):
    model = qmoe.load(tiny_folder, scheme)
    stack = model.layers[1].mlp.experts.down_proj
    if scheme == "nvfp4":
        stack.row_scale[2, 5] *= 3
    elif "asym" in scheme:
        stack.antiquant_offset.data = stack.antiquant_offset + 0.25
    with pytest.warns(UserWarning, match="only qmoe will read it"):
        qmoe.save(model, tmp_path)
    assert (
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"]
        == "qmoe"
    )
    assert_same_model(qmoe.load(tmp_path), model)


def test_a_mixed_odd_sized_sharded_model_reloads(tmp_path, monkeypatch):
    monkeypatch.setattr(_save, "_SHARD_BYTES", 5000)
    sizes = {"hidden_size": 42, "intermediate_size": 19, "num_layers": 2, "num_heads": 3}
    config = qmoe.models.DecoderConfig(
        vocab_size=257, num_experts=3, top_k=2, attention_bias=True, **sizes
    )
    model = qmoe.models.Decoder(config).bfloat16()
    qmoe.quantize(model, "w4a8-asym", skip=["layers.0.mlp", "*.o_proj"])
    qmoe.quantize(model.layers[1].self_attn, "w4a16")
    model.stop_tokens = (3, 4)
    qmoe.save(model, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    reloaded = qmoe.load(tmp_path)
    assert_same_model(reloaded, model)
    assert (reloaded.dtype, reloaded.stop_tokens) == (torch.bfloat16, (3, 4))


def test_loading_with_a_scheme_is_loading_then_quantizing(tiny_folder):
    seen, expected = [], qmoe.load(tiny_folder)
    model = qmoe.load(tiny_folder, "w4a8", progress=lambda *pair: seen.append(pair))
    qmoe.quantize(expected, "w4a8")
    assert_same_model(model, expected)
    layer = model.layers[0]
    assert (layer.mlp.experts.scheme.name, layer.self_attn.q_proj.scheme.name) == ("w4a8", "w8a8")
    assert isinstance(model.embed_tokens, QuantEmbedding)
    assert layer.mlp.router.weight.dtype == torch.float32
    assert seen[-1][0] == seen[-1][1]


def test_the_names_that_transformers_uses_in_memory_load_too(tiny_folder, tmp_path):
    shutil.copy(tiny_folder / "config.json", tmp_path)
    tensors = {name: t.clone() for name, t in reference_model().state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same_model(qmoe.load(tmp_path), qmoe.load(tiny_folder))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_loads(encoding, tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    text = (tmp_path / "config.json").read_text().replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert_same_model(qmoe.load(tmp_path), qmoe.load(tiny_folder))


@pytest.fixture
def saved(tiny_folder, tmp_path):
    qmoe.save(qmoe.load(tiny_folder, "w4a8"), tmp_path / "saved")
    return tmp_path / "saved"


EXPERT = "model.layers.1.block_sparse_moe.experts.3.up_proj"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{EXPERT}.weight_scale", None, "missing"),
        (f"{EXPERT}.weight_packed", None, "missing"),
        ("model.norm.weight", None, "missing"),
        (f"{EXPERT}.weight_zero_point", lambda _: torch.ones(1), "not in the model"),
        ("model.layers.2.input_layernorm.weight", lambda _: torch.ones(1), "not in the model"),
        (f"{EXPERT}.weight_packed", lambda t: t[:1], "expected shape"),
        (f"{EXPERT}.weight_packed", lambda t: t.float(), "expected dtype"),
        (f"{EXPERT}.weight_scale", lambda t: t[:, :1].contiguous(), "expected shape"),
        (f"{EXPERT}.weight_shape", lambda t: t - 1, "expected"),
        ("model.norm.weight", lambda t: t.to(torch.int8), "expected dtype"),
    ],
)
def test_a_wrong_tensor_is_named(name, change, message, saved):
    edit_tensors(saved, {name: change})
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        qmoe.load(saved)


def group(config):
    return config["quantization_config"]["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(model_type="llama"), "'llama' is not supported; qmoe loads granitemoe"),
        (lambda c: c.update(hidden_act="gelu"), "hidden_act is 'gelu'"),
        (lambda c: c.update(rope_scaling={"type": "longrope"}), "rope_type .* 'longrope'"),
        (lambda c: c.pop("num_local_experts"), "num_local_experts is missing"),
        (lambda c: c.update(hidden_size="64"), "hidden_size is '64'"),
        (lambda c: c.update(tie_word_embeddings=False), "lm_head.weight: missing"),
        (lambda c: c["qmoe"].update(format_version=99), "format version 99"),
        (lambda c: c.pop("quantization_config"), "config.json does not say how"),
        (lambda c: c["quantization_config"].update(quant_method="hqq"), "'hqq' .* or 'gptq'"),
        (lambda c: group(c)["weights"].update(num_bits=3), "num_bits = 3"),
        (lambda c: group(c)["input_activations"].update(symmetric=False), "symmetric = False"),
        (lambda c: group(c).pop("targets"), "malformed"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(change, message, saved):
    edit_config(saved, change)
    with pytest.raises(ValueError, match=message):
        qmoe.load(saved)


def test_damaged_and_absent_files_are_named(saved):
    with pytest.raises(ValueError, match="already quantized as w4a8"):
        qmoe.load(saved, "w8a8")
    weights = saved / "model.safetensors"
    with pytest.raises(NotADirectoryError, match="not a file"):
        qmoe.load(weights)
    os.truncate(weights, weights.stat().st_size - 1)
    with pytest.raises(ValueError, match=r"model\.safetensors: not a whole safetensors file"):
        qmoe.load(saved)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="only safetensors are read"):
        qmoe.load(saved)
    (saved / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b.safetensors"}}')
    with pytest.raises(ValueError, match="files beside it"):
        qmoe.load(saved)
    (saved / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json: not valid JSON"):
        qmoe.load(saved)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        qmoe.load(saved / "absent")


def test_save_refuses_a_model_that_its_config_does_not_describe(tiny_folder, tmp_path):
    model = qmoe.load(tiny_folder, "w8a8-asym")
    with pytest.raises(TypeError, match="save_weights"):
        qmoe.save(model.layers, tmp_path)
    model.layers[0].self_attn.o_proj = LinearWeightQuant(64, 64, scheme="w8a8")
    with pytest.raises(ValueError, match=r"o_proj\.bias: not as model\.config describes"):
        qmoe.save(model, tmp_path)
    model = qmoe.load(tiny_folder)
    model.layers[1].mlp.router.top_k = 1
    with pytest.raises(ValueError, match=r"router\.top_k: not as model\.config describes"):
        qmoe.save(model, tmp_path)
    assert not os.listdir(tmp_path)


def test_save_refuses_what_would_not_load_as_it_is(tiny_folder, tmp_path):
    models = [qmoe.load(tiny_folder, scheme) for scheme in ("w8a8", "w8a8", "w4a8")]
    models[0].norm = torch.nn.LayerNorm(64, eps=1e-5, bias=False)
    models[1].layers[0].self_attn.o_proj.antiquant_offset = torch.nn.Parameter(torch.ones(64, 1))
    stack = models[2].layers[0].mlp.experts.down_proj
    stack.antiquant_scale.data = stack.antiquant_scale.float()
    for model, message in zip(
        models,
        ["norm: not as", "o_proj: its offsets", "its scale is not torch.bfloat16"],
        strict=True,
    ):
        with pytest.raises(ValueError, match=message):
            qmoe.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "option", [{"rotary_dim": 4}, {"rope_scaling": qmoe.layers.LinearScaling(factor=2.0)}]
)
def test_save_refuses_rotary_settings_that_the_config_lacks(option, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_layers": 1, "num_heads": 4}
    config = qmoe.models.DecoderConfig(vocab_size=12, num_experts=3, top_k=2, **sizes)
    model = qmoe.models.Decoder(config)
    model.layers[0].self_attn = qmoe.layers.RotaryAttention(32, 4, **option)
    with pytest.raises(ValueError, match=rf"self_attn\.{next(iter(option))}.* not as model"):
        qmoe.save(model, tmp_path)


def test_shared_layers_words_and_a_single_stop_token_are_saved(tiny_folder, tmp_path):
    model, ids = qmoe.load(tiny_folder), token_ids(1, 9)
    qmoe.quantize(model.layers[0].self_attn, "w4a16")
    weight = model.layers[0].self_attn.o_proj.weight
    weight.data = (weight ^ 0x88).view(torch.int32)
    model.layers[1], model.stop_tokens = model.layers[0], 5
    qmoe.save(model, tmp_path)
    reloaded = qmoe.load(tmp_path)
    assert torch.equal(reloaded(ids), model(ids))
    assert reloaded.stop_tokens == (5, 0)  # and the tokenizer's


@pytest.mark.parametrize("scheme", [None, "w4a8"])
def test_each_matrix_goes_to_the_device_as_it_is_read(tiny_folder, scheme, monkeypatch):
    places, install = set(), Loader._install

    def look(loader):
        matrices = [t for _, t in loader._bindings]
        matrices += [p for layer in loader.layers.values() for p in layer.parameters()]
        places.update(t.device.type for t in matrices if t.ndim > 1)
        install(loader)

    monkeypatch.setattr(Loader, "_install", look)
    model = qmoe.load(tiny_folder, scheme, device="meta")
    assert places == {p.device.type for p in model.parameters()} == {"meta"}
    assert repr(model) == repr(qmoe.load(tiny_folder, scheme))


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "modelopt-gpt-oss"])
def test_biases_go_to_the_device_with_their_matrices(name):
    model = qmoe.load(FIXTURES / name, device="meta")
    assert any(name.endswith("bias") for name in model.state_dict())
    assert repr(model) == repr(qmoe.load(FIXTURES / name))


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ("gpu", ValueError, "expected one like cpu"),
        ("cuda:99", RuntimeError, "cuda:99 is unavailable"),
    ],
)
def test_a_missing_device_is_refused_before_anything_is_read(device, error, message):
    with pytest.raises(error, match=f"device: {message}"):
        qmoe.load("no/such-model", device=device)
