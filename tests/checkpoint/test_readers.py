"""Checkpoints that other packages packed, against those packages' own dequantization."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import reference_model
from support.fixtures import ATTENTION, EXPERTS, NAMES
from support.helpers import (
    FIXTURES,
    assert_same_model,
    edit_config,
    edit_tensors,
    needs_kernels,
    relative_error,
)

import qmoe
from qmoe.cli import main
from qmoe.formats import unpack_int4
from qmoe.layers import GroupedExperts, QuantGroupedExperts, QuantModule

pytestmark = pytest.mark.filterwarnings("ignore:some 4-bit experts are held in 8 bits")


def probe(k):
    return torch.randn(k, 4, generator=torch.Generator().manual_seed(k))


def stored_matrix(model, name, joined=False):
    """The weight that has this name on disk, with its rows in the order they have there."""
    path, expert, part = re.fullmatch(r"model\.(.*?)(?:\.(\d+)\.(\w+)_proj)?", name).groups()
    if expert is None:
        w = model.get_submodule(path).quant_weight.dequantize()
        alternates = model.config.model_type == "gpt_oss" and "gate_up" in name
        alternates &= not joined
        return torch.stack(w.chunk(2, 1), 2).flatten(1, 2) if alternates else w
    stack = model.get_submodule(f"{path}.{'down' if part == 'down' else 'gate_up'}_proj")
    w = stack.quant_weight.select(int(expert)).dequantize()
    return w if part == "down" else w.chunk(2)[part == "up"]


def dequantized(model):
    """The same decoder in float."""
    state = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, QuantModule):
            weight = layer.quant_weight.dequantize()
            state[name if weight.ndim == 3 else f"{name}.weight"] = weight
            state[f"{name}_bias"] = state.get(f"{name}.bias")
    plain = qmoe.models.Decoder(model.config)
    plain.load_state_dict({name: state[name] for name in plain.state_dict()})
    return plain


def test_the_fixtures_are_there():
    assert len(NAMES) >= 42


@pytest.mark.parametrize("name", NAMES)
def test_weights_match_the_producers_dequantization(name):
    model, expected = (
        qmoe.load(FIXTURES / name),
        load_file(FIXTURES / name / "expected.safetensors"),
    )
    assert isinstance(model.layers[0].mlp.experts, QuantGroupedExperts)
    for module, product in expected.items():
        if not module.endswith(".output"):
            w = stored_matrix(model, module, joined=name.startswith("llmcompressor"))
            assert relative_error(w @ probe(w.shape[-1]), product) < 1e-6, module


@pytest.mark.parametrize("name", NAMES)
def test_the_kernels_compute_with_those_weights(name, backend):
    model, ids = qmoe.load(FIXTURES / name, activations="float"), torch.randint(32, (2, 30))
    expected, cache = dequantized(model)(ids), qmoe.KVCache()
    steps = [model(chunk, cache) for chunk in ids.split([27, 1, 1, 1], dim=1)]
    assert relative_error(torch.cat(steps, dim=1), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:.*only qmoe will read it")
@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_checkpoint_is_saved_without_loss(name, tmp_path):
    model = qmoe.load(FIXTURES / name)
    qmoe.save(model, tmp_path / "folder")
    assert_same_model(qmoe.load(tmp_path / "folder"), model)
    qmoe.save_weights(model, tmp_path / "own.safetensors")
    with torch.device("meta"):
        blank = qmoe.models.Decoder(model.config)
    qmoe.load_weights(blank, tmp_path / "own.safetensors")
    assert_same_model(blank, model)


@pytest.mark.parametrize("name", NAMES)
def test_inspect_counts_the_experts_weights(name, capsys):
    experts = qmoe.load(FIXTURES / name).layers[0].mlp.experts
    count = 3 * experts.num_experts * experts.hidden_size * experts.intermediate_size
    count += sum(bias.numel() for bias in experts._biases() if bias is not None)
    assert main(["inspect", str(FIXTURES / name)]) == 0
    assert re.search(
        rf"\nexperts .*{experts.scheme.name[:3]}.* {count:,} ", capsys.readouterr().out
    )


@pytest.mark.parametrize("name", ["ct-w8a8-static", "msmodelslim-w8a8", "msmodelslim-w4a8"])
def test_static_activations_are_rounded_as_written(name, backend):
    model, expected = (
        qmoe.load(FIXTURES / name),
        load_file(FIXTURES / name / "expected.safetensors"),
    )
    for part in ("q_proj", "k_proj", "v_proj", "o_proj"):
        layer = model.layers[0].self_attn.get_submodule(part)
        step = (layer.antiquant_scale * layer.input_scale).T  # quant_bias is a whole number of them
        error = layer(probe(layer.in_features).T) - expected[f"{ATTENTION}.{part}.output"]
        assert (error.abs() <= 0.5 * step * (layer.bias is not None) + 1e-5).all()
    if name.startswith("ct"):
        stack = model.layers[0].mlp.experts.gate_up_proj
        y = stack(probe(64).T.repeat(3, 1), torch.tensor([4, 8, 12]))
        outputs = [
            [expected[f"{EXPERTS}.{e}.{p}_proj.output"] for p in ("gate", "up")] for e in range(3)
        ]
        assert relative_error(y, torch.cat([torch.cat(pair, 1) for pair in outputs])) < 1e-6


@pytest.mark.parametrize("name", ["gptq-v1-asym", "gptq-v2", "auto-round-asym"])
def test_those_files_hold_zero_points_of_zero(name):
    stack = qmoe.load(FIXTURES / name).layers[0].mlp.experts.gate_up_proj
    assert (stack.antiquant_offset == 8).any()


def test_gate_and_up_keep_their_own_orders_and_scales():
    order = qmoe.load(FIXTURES / "gptq-actorder").layers[0].mlp.experts.gate_up_proj.order
    assert not torch.equal(order[:, 0], order[:, 1])
    factors = qmoe.load(FIXTURES / "modelopt-nvfp4").layers[0].mlp.experts.gate_up_proj.row_scale
    assert (factors[:, 0] != factors[:, -1]).all()


@needs_kernels
@pytest.mark.parametrize("name", ["gptq-actorder", "ct-w8a8-static"])
def test_steps_with_input_maps_are_replayed(name):
    model, cache, ids = qmoe.load(FIXTURES / name), qmoe.KVCache(), torch.randint(32, (1, 4))
    captured = qmoe.capture(model)
    steps = torch.cat([captured(token, cache) for token in ids.split(1, dim=1)], dim=1)
    assert captured.status.how == "replayed"
    assert relative_error(steps, model(ids)) < 1e-5


def test_symmetric_gptq_in_natural_order_needs_no_offsets_or_order():
    assert qmoe.load(FIXTURES / "gptq-v1").layers[0].mlp.experts.scheme.name == "w4a16-fp16"


@pytest.mark.parametrize("name", ["awq", "gptq-actorder", "ct-w8a16", "ct-w8a8-static"])
def test_int8_activations_on_request(name, backend):
    model, ids = qmoe.load(FIXTURES / name, activations="int8"), torch.randint(32, (1, 20))
    schemes = {layer.scheme for layer in model.modules() if isinstance(layer, QuantModule)}
    assert {(scheme.activations, scheme.static) for scheme in schemes} == {("int8", False)}
    layer, x = model.layers[0].mlp, torch.randn(1, 20, 64)
    assert 0 < relative_error(layer(x), dequantized(model).layers[0].mlp(x)) < 0.03
    assert model(ids).isfinite().all()


def test_int8_activations_are_not_for_fp8_weights():
    with pytest.raises(ValueError, match=r"activations: int8 needs integer weights.* has fp8"):
        qmoe.load(FIXTURES / "fp8-block", activations="int8")


@pytest.mark.parametrize(
    ("name", "flags", "hints"),
    [
        ("awq", [], True),
        ("awq", ["--activations", "int8"], False),
        ("gptq-actorder", [], True),
        ("gpt-oss-mxfp4", [], True),
        ("modelopt-nvfp4", [], True),
        ("modelopt-nvfp4", ["--activations", "int8"], False),
        ("fp8-block", [], False),
        ("ct-w8a8", [], False),
    ],
)
def test_the_command_suggests_the_flag_where_it_helps(name, flags, hints, capsys):
    sizes = ["--prompt-tokens", "4", "--new-tokens", "2", "--repeats", "1"]
    assert main(["bench", str(FIXTURES / name), *sizes, *flags]) == 0
    assert ("--activations int8" in capsys.readouterr().err) == hints


def test_a_scheme_quantizes_what_the_file_left_in_float():
    model = qmoe.load(FIXTURES / "gpt-oss-mxfp4", "mxfp4")
    assert (model.lm_head.scheme.name, model.layers[0].mlp.experts.scheme.name) == (
        "w8a16",
        "mxfp4",
    )


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("ct-w4a16", "ignore"),
        ("fp8-block", "modules_to_not_convert"),
        ("awq", "modules_to_not_convert"),
    ],
)
@pytest.mark.parametrize("listed", [[], [f"{ATTENTION}.q_proj", f"{EXPERTS}.1.up_proj", "gate"]])
def test_tensors_outrank_a_skip_list(name, key, listed, copy):
    edit_config(folder := copy(name), lambda c: c["quantization_config"].update({key: listed}))
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / name))


def test_a_router_that_arrives_quantized_runs_in_float(copy):
    router, codes, scale = (
        "model.layers.0.mlp.gate",
        torch.randint(-128, 128, (3, 64)),
        torch.rand(3, 1),
    )
    edit_tensors(
        folder := copy("ct-w8a8"),
        {f"{router}.weight": codes.char(), f"{router}.weight_scale": scale},
    )
    assert torch.equal(qmoe.load(folder).layers[0].mlp.router.weight, codes * scale)


def test_shards_may_part_a_weight_from_its_scale(copy):
    folder = copy("fp8-block")
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    places = {name: f"part-{int('scale' in name)}.safetensors" for name in tensors}
    for shard in set(places.values()):
        save_file({name: t for name, t in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors").write_text("{}")
    (folder / "model.safetensors").rename(folder / "model.safetensors.index.json")
    edit_config(folder, lambda c: c.update(weight_map=places), "model.safetensors.index.json")
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / "fp8-block"))
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"part-1\.safetensors: no such file"):
        qmoe.load(folder)


@pytest.mark.parametrize("name", ["gptq-v2", "modelopt-nvfp4"])
def test_a_side_file_alone_gives_the_format(name, copy):
    edit_config(folder := copy(name), lambda c: c.pop("quantization_config"))
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / name))


def test_a_side_file_completes_the_config(copy):
    options = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    edit_config(folder := copy("gptq-v2"), lambda c: c.update(quantization_config=options))
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / "gptq-v2"))


def test_a_fused_gpt_oss_keeps_its_biases_whoever_packed_it():
    """All three fixtures come from one float model."""
    names = "gpt-oss-mxfp4", "modelopt-gpt-oss", "llmcompressor-fused-gpt-oss"
    first, *others = (qmoe.load(FIXTURES / name).layers[0].mlp.experts for name in names)
    for other in others:
        torch.testing.assert_close(other._biases(), first._biases(), rtol=0, atol=0)
        assert (
            relative_error(*(e.gate_up_proj.quant_weight.dequantize() for e in (other, first)))
            < 0.2
        )


@pytest.mark.parametrize("step", [1, -1])
def test_the_order_of_config_groups_does_not_matter(step, copy):
    def change(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        weight_only = group | {"targets": ["re:.*attn.*"], "input_activations": None}
        groups = [("a", group | {"targets": ["re:.*_proj$"]}), ("b", weight_only)]
        config["quantization_config"]["config_groups"] = dict(groups[::step])

    edit_config(folder := copy("ct-w8a8"), change)
    assert qmoe.load(folder).layers[0].self_attn.q_proj.scheme.per_token


def test_older_msmodelslim_names_and_unpacked_int4(copy):
    expected, folder = qmoe.load(FIXTURES / "msmodelslim-w4a8"), copy("msmodelslim-w4a8")
    codes = unpack_int4(expected.layers[0].mlp.experts.down_proj.weight, 32)
    edit_tensors(folder, {f"{EXPERTS}.{e}.down_proj.weight": codes[e] for e in range(3)})
    next(folder.glob("*.index.json")).unlink()
    next(folder.glob("quant*.safetensors")).rename(folder / "quant_model_weight_w4a8.safetensors")
    (folder / "quant_model_description.json").rename(folder / "quant_model_description_w4a8.json")
    assert_same_model(qmoe.load(folder), expected)


def test_a_bias_of_zeros_that_the_model_lacks_is_harmless(copy):
    edit_tensors(folder := copy("gptq-v1"), {f"{EXPERTS}.1.up_proj.bias": torch.zeros(64).half()})
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / "gptq-v1"))


@pytest.mark.parametrize("width", [96, 192, 2880])
def test_block_fp8_whose_last_block_is_short(width, tmp_path):
    """Against the format's formula, since transformers takes the block from the shapes."""
    theirs = reference_model(
        "qwen3_moe", num_hidden_layers=1, num_experts=2, moe_intermediate_size=width
    )
    theirs.save_pretrained(tmp_path)
    options = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_config(tmp_path, lambda c: c.update(quantization_config=options))
    tensors, expected = {}, {}
    for name in (f"{EXPERTS}.{e}.{part}_proj" for e in range(2) for part in ("gate", "up", "down")):
        n, k = (64, width) if "down" in name else (width, 64)
        codes, scale = (
            torch.randn(n, k).to(torch.float8_e4m3fn),
            torch.rand(-(-n // 128), -(-k // 128)),
        )
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scale}
        expected[name] = codes.float() * scale[torch.arange(n) // 128][:, torch.arange(k) // 128]
    edit_tensors(tmp_path, tensors)
    model, ids = qmoe.load(tmp_path), torch.randint(32, (1, 9))
    assert all(torch.equal(stored_matrix(model, name), w) for name, w in expected.items())
    assert relative_error(model(ids), dequantized(model)(ids)) < 1e-5


@pytest.mark.parametrize(
    "scheme",
    ["w4a8-g128", "w4a16-g128-asym-fp16", "w8a8-fp16", "fp8", "fp8-fp16", "mxfp4", "nvfp4"],
)
@pytest.mark.parametrize("width", [96, 192, 2880])
def test_odd_widths_and_zero_blocks_survive_saving(width, scheme, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": width, "num_layers": 1, "num_heads": 2}
    model = qmoe.models.Decoder(
        qmoe.models.DecoderConfig(vocab_size=9, num_experts=2, top_k=2, **sizes)
    )
    experts = model.requires_grad_(False).layers[0].mlp.experts
    experts.gate_up_proj[0] = experts.down_proj[1, :, :128] = 0
    qmoe.quantize(model, scheme)
    qmoe.save(model, tmp_path)
    assert_same_model(reloaded := qmoe.load(tmp_path), model)
    plain = dequantized(reloaded).layers[0].mlp.experts
    assert isinstance(plain, GroupedExperts)
    assert not plain.gate_up_proj[0].any()
    assert relative_error(plain.gate_up_proj, experts.gate_up_proj) < 0.16
    assert reloaded(torch.arange(9)[None]).isfinite().all()
    if scheme.startswith("fp8"):
        scale = load_file(tmp_path / "model.safetensors")[
            "model.layers.0.block_sparse_moe.experts.1.up_proj.weight_scale"
        ]
        assert scale.shape == (-(-width // 128), 1)


@pytest.mark.parametrize("scheme", ["w4a16-asym", "w4a16-g128", "w8a16", "fp8", "mxfp4", "nvfp4"])
def test_loaded_weights_take_little_more_than_their_files(scheme, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_layers": 1, "num_heads": 4}
    model = qmoe.models.Decoder(
        qmoe.models.DecoderConfig(vocab_size=9, num_experts=8, top_k=2, **sizes)
    )
    qmoe.quantize(model, scheme)
    qmoe.save(model, tmp_path)
    held = sum(p.untyped_storage().nbytes() for p in qmoe.load(tmp_path).parameters())
    assert held <= 1.05 * (tmp_path / "model.safetensors").stat().st_size
