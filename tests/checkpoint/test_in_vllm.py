"""Folders loaded by vLLM's own configs, models and weight loaders. Run by `make test-vllm`."""

import re

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from every_family import FAMILIES, write_expanded, write_float

import qmoe

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore:this folder is for vLLM")]

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
COMPANIONS = ("_packed", "_scale", "_zero_point", "_shape", "_global_scale")


@pytest.fixture(scope="module")
def vllm():
    import headless_vllm

    return headless_vllm


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("float")
    return lambda case: root / case if (root / case).exists() else write_float(case, root / case)


def values_of(tensors, name, shape):
    """What vLLM's parameters for one weight stand for, as its kernels read them."""
    codes = tensors.get(f"{name}_packed", tensors.get(name))
    if (scale := tensors.get(f"{name}_scale")) is None:
        return codes.float()
    k = shape[-1]
    if codes.dtype == torch.uint8:
        codes = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    elif codes.dtype == torch.int32:
        bits = 32 * codes.shape[-1] // k
        codes = unpack_from_int32(codes.flatten(0, -2), bits, (shape.numel() // k, k)).view(shape)
        if (zero := tensors.get(f"{name}_zero_point")) is not None:
            words = zero.mT.flatten(0, -2)
            zero = unpack_from_int32(words, bits, (len(words), shape[-2])).view(scale.mT.shape).mT
            codes = codes - zero.repeat_interleave(k // scale.shape[-1], -1)
    scale = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    if scale.shape[-2] != codes.shape[-2]:
        scale = scale.repeat_interleave(128, -2)[..., : codes.shape[-2], :]
    values = codes.float() * scale.repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)
    if (divisor := tensors.get(f"{name}_global_scale")) is not None:
        values /= divisor.view(len(values), -1)[:, :1, None]  # only the gate's is used
    return values


def assert_loaded_alike(packed, floats):
    """Each of the float model's parameters, which may be smaller where vLLM pads."""
    tensors = dict(packed.named_parameters())
    for name, expected in floats.named_parameters():
        found = values_of(tensors, name, expected.shape)
        if "w13_" in name and found.shape != expected.shape and "GptOss" not in str(type(packed)):
            found, expected = found.unflatten(1, (2, -1)), expected.unflatten(1, (2, -1))
        if found.ndim:
            found = found[tuple(map(slice, expected.shape))]
        # Both have been rounded to bf16: there the weights, and here at most their scales.
        torch.testing.assert_close(
            found,
            expected.float(),
            rtol=2**-7,
            atol=0,
            equal_nan=True,
            msg=lambda m: f"{name}: {m}",  # noqa: B023
        )
        assert not expected.ndim or not expected.isnan().any(), name


def check(vllm, model, folder):
    qmoe.save(model, folder / "packed", target="vllm")
    packed = vllm.load(folder / "packed")
    floats = write_expanded(qmoe.load(folder / "packed"), folder / "float")
    assert_loaded_alike(packed, vllm.load(floats))
    return packed


def methods(model):
    layers = (m for name, m in model.named_modules() if name.endswith("routed_experts"))
    return {type(layer.quant_method).__name__ for layer in layers}


METHODS = {
    "w4a16": "CompressedTensorsWNA16MoEMethod",
    "w4a16-g128-asym": "CompressedTensorsWNA16MoEMethod",
    "w8a16": "CompressedTensorsWNA16MoEMethod",
    "w8a8-token": "CompressedTensorsW8A8Int8MoEMethod",
    "fp8a8": "CompressedTensorsW8A8Fp8MoEMethod",
    "mxfp4": "PackedMxfp4MoEMethod",
    "nvfp4": "CompressedTensorsW4A4Nvfp4MoEMethod",
}


@pytest.mark.parametrize("scheme", METHODS)
@pytest.mark.parametrize("case", [c for c in FAMILIES if c != "gpt_oss" and "dense" not in c])
def test_every_weight_of_every_family_arrives(vllm, source, tmp_path, case, scheme):
    assert methods(check(vllm, qmoe.load(source(case), scheme), tmp_path)) == {METHODS[scheme]}


def test_gpt_oss_arrives_as_openai_stores_it(vllm, source, tmp_path):
    packed = check(vllm, qmoe.load(source("gpt_oss"), "mxfp4"), tmp_path)
    assert methods(packed) == {"GptOssMxfp4MoEMethod"}


@pytest.mark.parametrize("scheme", ["w4a16", "w4a16-asym", "w8a8-token", "fp8", "fp8-channel"])
def test_a_dense_model_arrives(vllm, source, tmp_path, scheme):
    check(vllm, qmoe.load(source("qwen3_5_text dense"), scheme), tmp_path)


@pytest.mark.parametrize("case", ["granitemoe", "mixtral", "minimax_m2", "gemma4_text", "olmoe"])
def test_layers_may_differ(vllm, source, tmp_path, case):
    overrides = {"layers.0.mlp": None, "layers.1.mlp": "w8a8-token", "layers.2.self_attn": "fp8"}
    packed = check(vllm, qmoe.load(source(case), "w4a16", overrides=overrides), tmp_path)
    assert len(methods(packed)) == 3


@pytest.mark.parametrize(("hidden", "inner"), [(64, 96), (192, 128), (256, 80), (144, 72)])
def test_what_is_accepted_or_named_as_nearest_arrives_in_any_size(vllm, tmp_path, hidden, inner):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "head_dim": 32}
    source = write_float("qwen3_moe", tmp_path / "source", **sizes, num_hidden_layers=1)
    for scheme in [*METHODS, "w4a16-channel", "w4a16-channel-asym", "w8a16-g64", "w4a16-asym"]:
        try:
            check(vllm, qmoe.load(source, scheme), tmp_path)
        except ValueError as error:
            if not str(error).startswith("target:"):
                raise
            if nearest := re.search(r"that it takes is ([\w-]+)", str(error)):
                check(vllm, qmoe.load(source, nearest[1]), tmp_path)


@pytest.mark.parametrize(
    "scheme", ["w8a8", "w4a8", "w4a8-token", "fp8", "w8a16-asym", "fp8a8-channel"]
)
def test_vllm_does_not_take_what_is_refused(vllm, source, tmp_path, scheme):
    model = qmoe.load(source("qwen3_moe"), None, overrides={"*.experts": scheme})
    with pytest.raises(ValueError, match="target: vLLM does not take"):
        qmoe.save(model, tmp_path, target="vllm")
    qmoe.save(model, tmp_path)
    with pytest.raises((RuntimeError, NotImplementedError, AssertionError, AttributeError)):
        vllm.load(tmp_path)


def test_its_triton_kernel_takes_negative_scales(vllm, source, tmp_path):
    """In Triton's interpreter, on the parameters that vLLM loaded."""
    from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_wna16_triton_kernel
    from vllm.triton_utils import tl

    model = qmoe.load(source("mixtral"), "w4a16")
    qmoe.save(model, tmp_path, target="vllm")
    layer = vllm.load(tmp_path).model.layers[0].block_sparse_moe.experts.routed_experts
    codes, scale = layer.w2_weight_packed.view(torch.uint8), layer.w2_weight_scale.float()
    assert 0.3 < (scale < 0).float().mean() < 0.7
    x, y = torch.randn(16, 128), torch.empty(16, 1, 128)
    rows, expert, count = (torch.tensor(v, dtype=torch.int32) for v in (range(16), [2], [16]))
    tiles = {
        "BLOCK_SIZE_M": 16,
        "BLOCK_SIZE_N": 32,
        "BLOCK_SIZE_K": 32,
        "GROUP_SIZE_M": 1,
        "SPLIT_K": 1,
    }
    invoke_fused_moe_wna16_triton_kernel(
        x, codes, y, scale, None, None, rows, expert, count, False, 1, tiles, tl.float32,
        use_int8_w8a16=False, use_int4_w4a16=True, block_shape=[0, 32],
    )  # fmt: skip
    weight = model.layers[0].mlp.experts.down_proj.quant_weight.dequantize()[2]
    torch.testing.assert_close(y[:, 0], x @ weight.T)


@pytest.mark.parametrize("case", FAMILIES)
def test_a_transformers_model_arrives_too(vllm, source, tmp_path, case):
    from qmoe import hf

    model = hf.from_pretrained(source(case), "mxfp4" if case == "gpt_oss" else "w4a16")
    check(vllm, model, tmp_path)
