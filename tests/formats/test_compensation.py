"""Error-compensating rounding, against its plain definition."""

import pytest
import torch
from support.helpers import TABLES

from qmoe.formats._compensation import compensate
from qmoe.formats._weight import channel_scales, per_channel
from qmoe.functional import linear, quantize_weight
from qmoe.quantization._calibration.inputs import Inputs

INTEGERS = ["w4a8", "w8a8", "w4a16-g48-asym", "w8a16-asym", "w4a16-channel", "w8a16-g16-fp16"]
FLOATS = ["fp8", "fp8-g32", "hif8", "mxfp4", "nvfp4"]


def problem(k=100):
    mixing = torch.randn(2, k, k) * torch.rand(k, 1) ** 4
    x = torch.randn(2, 400, k) @ mixing * (torch.rand(k) + 0.1)
    hessian = x.mT @ x
    return torch.randn(2, 24, k), hessian + 0.01 * hessian[0].diag().mean() * torch.eye(k)


def loss(weight, rounded, hessian):
    error = rounded.dequantize() - weight
    return ((error @ hessian) * error).sum()


def one_column_at_a_time(weight, hessian, found):
    """On the grid of `found`: round a column, and refit the others by least squares."""
    scales = channel_scales(found).expand_as(weight).double()
    offsets = torch.zeros(()) if found.offset is None else per_channel(found, found.offset)
    offsets, half = offsets.expand_as(weight), 2 ** (found.scheme.bits - 1)
    weight, hessian, sizes = weight.double(), hessian.double(), hessian.diag().tolist()
    groups = torch.arange(len(sizes)).split(found.scheme.group_size or len(sizes))
    groups = [sorted(group.tolist(), key=lambda j: -sizes[j]) for group in groups]
    order = [j for group in sorted(groups, key=lambda g: -sizes[g[0]]) for j in group]
    for place, j in enumerate(order):
        codes = ((weight[:, j] / scales[:, j]).round() - offsets[:, j]).clamp(-half, half - 1)
        error, rest = weight[:, j] - (codes + offsets[:, j]) * scales[:, j], order[place + 1 :]
        weight[:, j] -= error
        weight[:, rest] += error[:, None] * torch.linalg.solve(
            hessian[rest][:, rest], hessian[rest, j]
        )
    return weight.float()


@pytest.mark.parametrize("scheme", INTEGERS)
def test_it_follows_the_definition(scheme):
    weight, hessian = problem()
    compensate(found := quantize_weight(weight, scheme), weight, hessian)
    for b in range(2):
        expected = one_column_at_a_time(weight[b], hessian[b], found.select(b))
        # fp32 may settle a near tie the other way, and the rest of that row then differs.
        same = torch.isclose(found.select(b).dequantize(), expected, atol=1e-5).all(1)
        assert same.sum() >= len(same) - 1


@pytest.mark.parametrize("scheme", INTEGERS + FLOATS + TABLES)
def test_it_loses_less_than_data_free_rounding(scheme):
    weight, hessian = problem()
    before = loss(weight, found := quantize_weight(weight, scheme), hessian)
    compensate(found, weight, hessian)
    assert loss(weight, found, hessian) < 0.25 * before


@pytest.mark.parametrize("scheme", ["w4a8", "w4a16-asym", "mxfp4", "nvfp4"])
def test_scales_favour_the_channels_that_matter(scheme):
    weight, hessian = torch.randn(1, 64, 64), torch.diag(torch.rand(64) ** 8 + 1e-3)[None]
    before = loss(weight, found := quantize_weight(weight, scheme), hessian)
    compensate(found, weight, hessian)  # which has no correlations to work with
    assert loss(weight, found, hessian) < 0.9 * before


@pytest.mark.parametrize("scheme", INTEGERS + FLOATS + TABLES)
def test_zeros_stay_zeros_and_large_weights_go_in_parts(scheme, monkeypatch):
    weight, hessian = problem(37)
    weight[0, :5] = weight[1] = 0
    compensate(whole := quantize_weight(weight, scheme), weight, hessian)
    assert not whole.dequantize()[weight == 0].any()
    monkeypatch.setattr("qmoe.formats._compensation._MOST_WEIGHTS", 8 * 37)
    compensate(parts := quantize_weight(weight, scheme), weight, hessian)
    assert torch.equal(parts.dequantize(), whole.dequantize())


def test_inputs_sum_up_to_their_hessian(backend):
    x, weights = torch.randn(3000, 300) * (torch.rand(300) + 0.5), torch.rand(3000) ** 2
    inputs = Inputs(300, x.device)
    for rows, shares in zip(x.split(700), weights.split(700), strict=True):
        inputs.add(rows, shares)
    expected, found = (x * weights[:, None]).T @ (x * weights[:, None]), inputs.hessian(None)
    torch.testing.assert_close(inputs.energy, expected.diag() / 3000)
    torch.testing.assert_close(found.triu(1), expected.triu(1) / expected.diag().max())
    assert 0.95 < inputs.sample.square().mean() / inputs.energy.mean() < 1.05


@pytest.mark.parametrize("size", [0, 1e-15, 1, 1e12])
def test_a_hessian_can_be_factored_whatever_the_inputs(size):
    x = torch.zeros(200, 40)
    x[:, :3], x[:, 3:30] = 1e4 * torch.randn(200, 1), 1e-3  # twins, constants and dead channels
    (inputs := Inputs(40, x.device)).add(x * size)
    assert torch.linalg.cholesky(inputs.hessian(None).double()).isfinite().all()


@pytest.mark.parametrize("preset", ["w4a16", "w4a8", "w8a16", "w8a8"])
@pytest.mark.parametrize("options", ["g32-asym", "channel-asym", "g32"])
def test_rows_and_groups_of_zeros_give_exactly_zero(preset, options, backend):
    weight, hessian = problem(96)
    weight[:, 3], weight[:, 5, 32:64] = 0, 0
    x = torch.randn(40, 96) * 1000
    x[0, :32], x[0, 64:] = 0, 0
    rounded = quantize_weight(weight, f"{preset}-{options}")
    for calibrated in (False, True):
        if calibrated:
            compensate(rounded, weight, hessian)
        for tokens in (1, 40):
            y = linear(x[:tokens], rounded.select(0))
            assert not y[:, 3].any()
            assert "channel" in options or y[0, 5] == 0
