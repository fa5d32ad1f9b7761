"""Random inputs and comparisons for the kernel tests."""

import contextlib
import csv
import json
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_map_only

import qmoe
from qmoe import functional
from qmoe.formats import QuantWeight, Scheme

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
PRESETS = ["w8a8", "w4a8", "w8a16", "w4a16"]
SCHEMES = [
    *PRESETS,
    "w8a8-token",
    "w4a8-token",
    "w8a8-g32-asym-fp16",
    "w4a8-g96-asym-fp32",
    "w4a8-channel",
    "w8a16-g64-asym-bf16",
    "w4a16-g20-asym",
]
FIXTURES = Path(__file__).parents[1] / "fixtures"
FLOAT_SCHEMES = ["fp8", "fp8-channel-bf16", "hif8", "hif8-g20", "mxfp4", "nvfp4"]
FP4_ON_INT8 = ["mxfp4a8", "nvfp4a8", "mxfp4a8-token", "nvfp4a8-token"]
TABLES = ["w4a8-table", "w3a8", "w2a8"]
TABLE_SCHEMES = [*TABLES, "w4a16-table", "w3a16", "w2a16", "w4a8-table-token", "w3a8-token"]

needs_kernels = pytest.mark.skipif(
    qmoe.available_backends() == ["torch"], reason="the compiled kernels are unavailable"
)

seeds = st.integers(0, 2**31)
dtypes = st.sampled_from(FLOATS)
# Around the vector, block, panel and span boundaries.
widths = st.integers(1, 70) | st.sampled_from([96, 127, 255, 256, 257, 320, 513])
token_counts = st.integers(0, 14) | st.sampled_from([33, 129, 261])
weight_kinds = (
    st.sampled_from(SCHEMES + FLOAT_SCHEMES + FP4_ON_INT8 + TABLE_SCHEMES)
    | st.sampled_from(PRESETS)
    | dtypes
)


def random_weight(shape, kind, parts=1):
    """A float tensor for a dtype; for a scheme, codes over their whole range, -128 included."""
    size = shape[-1] ** -0.5
    if isinstance(kind, torch.dtype):
        return (torch.randn(shape) * size).to(kind)
    weight = QuantWeight.zeros(shape, kind, parts=parts)
    half = 2 ** (Scheme.parse(kind).bits - 1)
    codes = weight.codes.view(torch.uint8).random_(0, 256)
    if weight.scheme.weights == "mxfp4":
        weight.scale.random_(118, 124)
        return weight
    if weight.scheme.weights == "nvfp4":
        weight.scale.view(torch.uint8).random_(0, 127)
        weight.row_scale.uniform_(0, size / 448)
        return weight
    if weight.scheme.coding.levels:
        weight.scale.random_(-128, 128)
        weight.row_scale.uniform_(0, size / (64 * weight.scheme.coding.largest))
        return weight
    if weight.scheme.weights in ("fp8", "hif8"):
        codes[~weight.dequantize().isfinite()] = 0
        half = 448 if weight.scheme.weights == "fp8" else 32768
    weight.scale.copy_(torch.randn(weight.scale.shape) * size / half)
    if weight.offset is not None:
        weight.offset.copy_(torch.randn(weight.offset.shape) * half / 4)
    if weight.order is not None:
        weight.order.copy_(torch.rand(weight.order.shape).argsort())
    if weight.input_scale is not None:
        weight.input_scale.uniform_(0.01, 0.03)
        weight.input_offset.random_(-20, 20)
    return weight


def hifloat8_table():
    with (Path(__file__).parents[1] / "data" / "hifloat8.csv").open() as file:
        return torch.tensor([float(row["value"]) for row in csv.DictReader(file)])


def pack_words(values):
    """Ascend's int4: eight two's complement nibbles to an int32, along the last dimension."""
    nibbles = values.long().unflatten(-1, (-1, 8)) & 15
    return (nibbles << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def assert_loose(actual, expected, tolerance):
    """Ascend's assertRtolEqual: few elements are off absolutely, or few are off relatively."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.double(), expected.double()
    assert torch.equal(actual.isnan(), expected.isnan())
    error = (actual - expected).abs()
    bounds = tolerance, tolerance * torch.maximum(actual.abs(), expected.abs())
    assert min((error > bound).sum() for bound in bounds) <= tolerance * error.numel()


def gradients(function, *inputs):
    """Of every float input, in a fixed random direction."""
    leaves = [t.clone().requires_grad_() if t.is_floating_point() else t for t in inputs]
    y = function(*leaves)
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(y, [t for t in leaves if t.requires_grad], direction.to(y))


def as_float(weight):
    return weight.dequantize() if isinstance(weight, QuantWeight) else weight.float()


def strided(value):
    """The same values, laid out with gaps and in reversed dimension order."""
    if isinstance(value, QuantWeight):
        return QuantWeight(*map(strided, value))
    if not isinstance(value, torch.Tensor) or not value.ndim:
        return value
    backwards = list(range(value.ndim))[::-1]
    roomy = value.new_zeros([2 * n + 1 for n in value.shape[::-1]]).permute(backwards)
    return roomy[(slice(1, None, 2),) * value.ndim].copy_(value)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def kernel_and_definition(op, *args, **kwargs):
    """Both results, once the kernel has given the same bits for 1 and 2 threads and for strides."""
    with qmoe.use_backend(None):
        with threads(1):
            result = op(*args, **kwargs)
            # A second call of one signature reuses the first one's packed struct.
            copies, options = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            repeated = op(*copies, **options)
        with threads(2):
            again = op(*map(strided, args), **{k: strided(v) for k, v in kwargs.items()})
    torch.testing.assert_close([again, repeated], [result] * 2, rtol=0, atol=0, equal_nan=True)
    with qmoe.use_backend("torch"):
        return result, op(*args, **kwargs)


def assert_near(actual, expected, slack=0.0):
    """Equal but for fp32 summation order, one rounding to the output's type, and `slack`."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not expected.numel():
        return
    info, actual, expected = torch.finfo(expected.dtype), actual.float(), expected.float()
    assert actual.isfinite().all()
    bound = 1e-5 * max(expected.abs().max(), 0.1) + info.eps * expected.abs() + slack
    excess = (actual - expected).abs() - bound
    assert (excess <= 0).all(), f"off by {excess.max()} more than allowed"


def requantization_slack(x, ids, mixing, gate_up, down, **form):
    """How far the output can move if SwiGLU values on a rounding boundary fall the other way."""
    slack = torch.zeros(x.shape)
    if not isinstance(down, QuantWeight) or down.scheme.activations != "int8":
        return slack
    for e in range(down.shape[0]):
        token, pick = torch.where(ids == e)
        h = functional.activate(functional.linear(x[token].float(), gate_up.select(e)), **form)
        step = functional.quantize_activations(h, per_token=down.scheme.per_token)[1]
        step = step[:, None] if step.ndim == 1 else step.repeat_interleave(32, 1)[:, : h.shape[1]]
        undecided = ((h / step).abs() % 1 - 0.5).abs() < 2e-3
        moved = (undecided * step) @ as_float(down)[e].abs().T
        slack.index_add_(0, token, moved * mixing[token, pick, None].abs())
    return slack


def assert_same_model(actual, expected):
    assert repr(actual) == repr(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    ids = torch.randint(expected.config.vocab_size, (2, 9))
    assert torch.equal(actual(ids), expected(ids))


def edit_tensors(folder, changes):
    """By name: a new tensor, a function of the old one, or None to remove it."""
    [path] = folder.glob("*model*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, change in changes.items():
        old = tensors.pop(name, None)
        if change is not None:
            tensors[name] = (change(old) if callable(change) else change).contiguous()
    save_file(tensors, path)


def edit_config(folder, change, name="config.json"):
    config = json.loads((folder / name).read_text())
    change(config)
    (folder / name).write_text(json.dumps(config))


def relative_error(actual, expected):
    actual, expected = actual.detach().float(), expected.detach().float()
    return float((actual - expected).norm() / expected.norm())
