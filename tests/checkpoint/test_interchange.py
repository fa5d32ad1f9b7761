"""The on-disk layout, against compressed-tensors' and transformers' own code."""

import copy
import json

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors import PackedQuantizationCompressor as Packer
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file, save_file
from support.tiny import reference_model, token_ids
from transformers import AutoModelForCausalLM

import qmoe


@pytest.mark.parametrize(
    "scheme",
    [
        *("w8a8", "w8a8-token", "w4a8", "w4a16-asym", "w8a16-g32-asym", "fp8-g32"),
        *("mxfp4", "nvfp4", "mxfp4a8", "nvfp4a8-token"),
    ],
)
def test_compressed_tensors_reads_what_qmoe_writes(scheme, tiny_folder, tmp_path):
    model = qmoe.load(tiny_folder, scheme)
    qmoe.save(model, tmp_path)
    config = QuantizationConfig(
        **json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    )
    tensors, layer = load_file(tmp_path / "model.safetensors"), model.layers[1]
    gate_up, experts = (
        layer.mlp.experts.gate_up_proj.quant_weight,
        "layers.1.block_sparse_moe.experts",
    )
    for module, weight in {
        "embed_tokens": model.embed_tokens.quant_weight,
        "layers.1.self_attn.k_proj": layer.self_attn.k_proj.quant_weight,
        f"{experts}.2.gate_proj": gate_up.select((2, slice(96))),
        f"{experts}.2.up_proj": gate_up.select((2, slice(96, None))),
        f"{experts}.4.down_proj": layer.mlp.experts.down_proj.quant_weight.select(4),
    }.items():
        name = f"model.{module}"
        [group] = [
            g for g in config.config_groups.values() if any(match_name(name, t) for t in g.targets)
        ]
        assert not any(match_name(name, target) for target in config.ignore)
        state = {
            k.removeprefix(f"{name}."): t for k, t in tensors.items() if k.startswith(f"{name}.")
        }
        if state["weight_scale"].dtype == torch.bfloat16:
            state["weight_scale"] = state["weight_scale"].float()
        found = BaseCompressor.get_value_from_registry(group.format).decompress(state, group)[
            "weight"
        ]
        # Its nvfp4 decoder rounds both the scale and the product to bf16.
        rounding = 2**-7 if weight.scheme.weights == "nvfp4" else 0
        torch.testing.assert_close(found.float(), weight.dequantize(), rtol=rounding, atol=0)
        inputs = group.input_activations
        expected = (
            None if "a8" not in scheme else ("token", None) if "token" in scheme else ("group", 32)
        )
        assert (inputs and (inputs.strategy, inputs.group_size)) == expected


def test_compressed_tensors_rounds_fp8_activations_as_qmoe_does(tiny_folder, tmp_path):
    qmoe.save(qmoe.load(tiny_folder, "fp8a8"), tmp_path)
    options = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    [group] = QuantizationConfig(**options).config_groups.values()
    args, x = group.input_activations, torch.randn(1, 3, 256)
    theirs = fake_quantize(x, *compute_dynamic_scales_and_zp(x, args, module=None), args)
    identity = qmoe.functional.quantize_weight(448 * torch.eye(256), "fp8a8")
    torch.testing.assert_close(qmoe.functional.linear(x, identity) / 448, theirs)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_qmoe_reads_what_compressed_tensors_writes(bits, symmetric, tiny_folder, tmp_path):
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, group_size=32)
    group = QuantizationScheme(targets=["Linear"], weights=args)
    tensors, name = load_file(tiny_folder / "model.safetensors"), "model.layers.0.self_attn.v_proj"
    weight = tensors.pop(f"{name}.weight")
    scale, zero = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=-1), args)
    packed = Packer.compress(
        {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, group
    )
    save_file(
        tensors | {f"{name}.{k}": t for k, t in packed.items()}, tmp_path / "model.safetensors"
    )
    quantization = QuantizationConfig(config_groups={"group_0": group}, format="pack-quantized")
    config = json.loads((tiny_folder / "config.json").read_text())
    config["quantization_config"] = quantization.model_dump(mode="json")
    (tmp_path / "config.json").write_text(json.dumps(config))

    loaded = qmoe.load(tmp_path).layers[0].self_attn.v_proj.quant_weight
    assert torch.equal(loaded.dequantize(), Packer.decompress(packed, group)["weight"])


def test_transformers_reads_an_unquantized_folder(tiny_folder, tmp_path):
    qmoe.save(qmoe.load(tiny_folder), tmp_path)
    ids = token_ids(1, 9)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    # Copied out of the mapped file, since some builds of BLAS round by alignment.
    assert torch.equal(copy.deepcopy(theirs)(ids).logits, reference_model()(ids).logits)
