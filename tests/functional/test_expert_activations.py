"""Experts with each activation, gated or not, and the stepwise pass, against dense formulas."""

import pytest
import torch
from support.helpers import as_float, assert_near, gradients, random_weight
from torch.nn.functional import gelu, silu

from qmoe import functional

E, H, INNER = 3, 70, 40
FORMULAS = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda z: gelu(z, approximate="tanh"),
    "relu2": lambda z: z.clamp(min=0) ** 2,
}


def routed():
    return torch.randn(2, 5, H), torch.randint(E + 1, (2, 5, 2)), torch.rand(2, 5, 2)


@pytest.mark.parametrize("kind", [torch.float32, "w4a16", "w4a16-ordered"], ids=str)
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", functional.EXPERT_ACTIVATIONS)
def test_experts_and_their_gradients(activation, gated, kind, backend):
    rows = (1 + gated) * INNER
    weights = random_weight((E, rows, H), kind, 1 + gated), random_weight((E, H, INNER), kind)
    inputs = *routed(), torch.randn(E, rows), torch.randn(E, H)
    inputs += weights if kind == torch.float32 else ()

    def ours(x, ids, mixing, first_bias, second_bias, *own):
        options = {"gate_up_bias": first_bias, "down_bias": second_bias, "gated": gated}
        return functional.experts(
            x, ids, mixing, *(own or weights), activation=activation, **options
        )

    def dense(x, ids, mixing, first_bias, second_bias, *own):
        first, second = map(as_float, own or weights)
        z = torch.einsum("bsh,enh->bsen", x, first) + first_bias
        h = FORMULAS[activation](z[..., :INNER]) * (z[..., INNER:] if gated else 1)
        answers = torch.einsum("bsei,ehi->bseh", h, second) + second_bias
        shares = (mixing[..., None] * (ids[..., None] == torch.arange(E))).sum(2)
        return torch.einsum("bseh,bse->bsh", answers, shares)

    assert_near(ours(*inputs), dense(*inputs))
    for found, expected in zip(gradients(ours, *inputs), gradients(dense, *inputs), strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("activation", FORMULAS)
def test_activations_over_their_whole_range(activation):
    z = torch.cat([torch.linspace(-15, 15, 3001), torch.tensor([-1e9, 1e9, torch.nan])])[:, None]
    one, ids = torch.ones(1, 1, 1), torch.zeros(len(z), 1).long()
    y = functional.experts(z, ids, torch.ones_like(z), one, one, activation=activation, gated=False)
    expected = FORMULAS[activation](z.double()).float()
    torch.testing.assert_close(y, expected, rtol=2e-6, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "relu"}, "activation: expected 'silu' or"),
        ({"gated": "no"}, "gated: expected True or False"),
        ({"gated": False}, r"gate_up: expected shape \[E, 40, H\]"),
        ({"activation": "gelu", "clamp": functional.SwiGLUClamp()}, "clamp: expected only with"),
        ({"gated": False, "clamp": functional.SwiGLUClamp()}, "clamp: expected only with"),
    ],
)
def test_bad_options_are_named(options, message):
    weights = torch.ones(E, 2 * INNER, H), torch.ones(E, H, INNER)
    with pytest.raises(ValueError, match=message):
        functional.experts(*routed(), *weights, **options)


def test_the_stepwise_pass_ignores_what_skipped_picks_give(backend):
    x, ids, mixing = routed()
    mixing[ids == E] = torch.nan
    up, down = torch.randn(E, INNER, H) / 8, torch.randn(E, H, INNER) / 8

    def network(rows, ends):
        h = functional.activate(functional.grouped_linear(rows, up, ends), "relu2", gated=False)
        answers = functional.grouped_linear(h, down, ends)
        return torch.cat([answers[: ends[-1]], answers[ends[-1] :] + torch.nan])

    expected = functional.experts(x, ids, mixing, up, down, activation="relu2", gated=False)
    assert_near(functional.stepwise_experts(x, ids, mixing, E, network), expected)
