"""A router's logits, and the losses on them."""

import math

import pytest
import torch
from support.helpers import assert_near, gradients
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.models.switch_transformers.modeling_switch_transformers import router_z_loss_func

from qmoe.functional import load_balancing_loss, route, router_z_loss

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_logits_are_fp32_and_differentiable(scoring, backend):
    inputs = torch.randn(2, 5, 40), torch.randn(6, 40), torch.randn(6)

    def routed(x, weight, bias, **options):
        return route(x, weight, 2, bias=bias, scoring=scoring, scale=2.0, **options)

    *picks, logits = routed(*inputs, return_logits=True)
    torch.testing.assert_close(picks, list(routed(*inputs)), rtol=0, atol=0)
    assert_near(logits, torch.nn.functional.linear(*inputs))
    assert routed(*(t.bfloat16() for t in inputs), return_logits=True)[2].dtype == torch.float32
    found = gradients(lambda *inputs: routed(*inputs, return_logits=True)[2], *inputs)
    for pair in zip(found, gradients(torch.nn.functional.linear, *inputs), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("mask", [None, MASK, MASK.bool()])
@pytest.mark.parametrize("top_k", [1, 3])
def test_the_balancing_loss_is_transformers_over_top_k(top_k, mask):
    def ours(logits):
        return top_k * load_balancing_loss(logits, logits.topk(top_k).indices, mask=mask)

    def theirs(logits):
        return load_balancing_loss_func(logits.flatten(1, 2).unbind(), 6, top_k, mask)

    logits = torch.randn(3, 2, 5, 6)
    torch.testing.assert_close(ours(logits), theirs(logits))
    torch.testing.assert_close(gradients(ours, logits), gradients(theirs, logits))


def test_sigmoid_scores_are_normalized():
    logits = torch.tensor([[0.75, 0.25, 0.5], [0.5, 0.25, 0.25]]).logit()
    loss = load_balancing_loss(logits, torch.tensor([[0, 2], [0, 9]]), scoring="sigmoid")
    assert float(loss) == pytest.approx(3 * (2 / 4 * 1 / 2 + 1 / 4 * (1 / 3 + 1 / 4) / 2))
    even = load_balancing_loss(
        torch.full((3, 3), -200.0), torch.arange(3)[:, None], scoring="sigmoid"
    )
    assert float(even) == pytest.approx(1)


def test_the_z_loss():
    logits = torch.randn(2, 5, 6)
    torch.testing.assert_close(router_z_loss(logits), router_z_loss_func(logits))
    assert float(router_z_loss(torch.zeros(4, 6).bfloat16())) == pytest.approx(math.log(6) ** 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_padding_counts_for_nothing_whatever_it_holds(compiled):
    def both(logits, ids, mask=None):
        return load_balancing_loss(logits, ids, mask=mask) + router_z_loss(logits, mask=mask)

    losses = torch.compile(both, fullgraph=True, backend="aot_eager") if compiled else both
    logits, ids, kept = torch.randn(2, 5, 6), torch.randint(6, (2, 5, 2)), MASK.bool()
    logits[~kept] = torch.nan
    torch.testing.assert_close(losses(logits, ids, MASK), both(logits[kept], ids[kept]))
    assert gradients(lambda logits: losses(logits, ids, MASK), logits)[0].isfinite().all()
    assert losses(logits, ids, MASK * 0) == 0 == both(logits[:0], ids[:0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": MASK.T}, "mask: expected shape"),
        ({"mask": MASK[..., None]}, "mask: expected shape"),
        ({"mask": MASK * -1e9}, "mask: expected dtype"),
        ({"expert_ids": torch.zeros(10, 2).long()}, "expert_ids: expected shape"),
        ({"expert_ids": torch.full((2, 5, 2), -1)}, "expert_ids: expected no negative"),
        ({"scoring": "tanh"}, "scoring: expected"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"logits": torch.randn(2, 5, 6), "expert_ids": torch.zeros(2, 5, 2).long()}
    with pytest.raises(ValueError, match=message):
        load_balancing_loss(**arguments | change)
