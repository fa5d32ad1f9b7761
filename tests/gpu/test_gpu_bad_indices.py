"""A GPU cannot raise for a bad value. It skips a bad pick, and answers the rest with NaN.

The interpreter checks every access for bounds as well.
"""

import pytest
import torch
from support.helpers import random_weight

from qmoe import functional

WILD = [-1, -(2**62), 2**62, 2**32]
BAD_LISTS = [[3, 2, 5], [-1, 2, 5], [1, 2, 6], [2**40, 2**41, 2**62], [-(2**63), 0, 5]]


@pytest.mark.parametrize("wild", WILD)
def test_a_bad_expert_id_is_skipped(running, wild):
    weights = random_weight((3, 64, 32), "w4a8"), random_weight((3, 32, 32), "w4a8")
    x, mixing = torch.randn(2, 32), torch.tensor([[0.5, torch.nan], [torch.nan, torch.inf]])
    ids = torch.tensor([[1, wild], [wild, wild]])
    y = running.run(functional.experts, x, ids, mixing, *weights)
    assert torch.equal(
        y[:1], running.run(functional.experts, x[:1], ids[:1, :1], mixing[:1, :1], *weights)
    )
    assert not y[1].any()


@pytest.mark.parametrize("wild", [*WILD, 2])
def test_a_bad_place_is_skipped(running, wild):
    rows, places = torch.randn(2, 8), torch.tensor([[wild, 1]])
    assert torch.equal(
        running.run(functional.unsort_and_mix, rows, places, torch.ones(1, 2)), rows[1:]
    )


def test_a_bad_place_has_no_gradient(running):
    def gradients(rows, places, weights):
        rows, weights = rows.detach().requires_grad_(), weights.detach().requires_grad_()
        y = functional.unsort_and_mix(rows, places, weights)
        return torch.autograd.grad(y.sum(), (rows, weights))

    rows, weights = running.run(
        gradients, torch.ones(2, 8), torch.tensor([[9, 1]]), torch.ones(1, 2)
    )
    assert (rows.sum(1).tolist(), weights.tolist()) == ([0, 8], [[0, 8]])


@pytest.mark.parametrize("wild", [*WILD, 11])
def test_a_bad_token_id_gives_nan(running, wild):
    rows = running.run(
        functional.embedding, torch.tensor([wild, 10]), random_weight((11, 40), "w4a8")
    )
    assert rows.isnan().sum(1).tolist() == [40, 0]


@pytest.mark.parametrize("ends", BAD_LISTS, ids=str)
def test_a_bad_group_list_gives_nan(running, ends):
    x, ends = torch.randn(5, 32), torch.tensor(ends)
    weight, smooth = random_weight((3, 8, 32), "w8a8"), torch.ones(3, 16)
    assert running.run(functional.grouped_linear, x, weight, ends).isnan().all()
    assert running.run(functional.grouped_outer, x, x, ends).isnan().all()
    assert running.run(functional.swiglu_quant, x, ends, smooth)[1].isnan().all()
    ordered = random_weight((3, 8, 32), "w8a16-ordered")
    assert running.run(functional.grouped_linear, x, ordered, ends).isnan().all()


@pytest.mark.parametrize("wild", [-1, 32])
def test_a_bad_order_gives_nan(running, wild):
    weight = random_weight((8, 32), "w4a8-ordered")
    weight.order[0, 5] = wild
    assert running.run(functional.linear, torch.randn(2, 32), weight).isnan().all()


def attend(card, indices, **layout):
    """Two sequences, in blocks of four keys."""
    torch.manual_seed(0)
    query, key = torch.randn(2, 1, 2, 16), torch.randn(3, 4, 16)
    layout = {"key_lengths": [6, 3], "block_table": [[2, 0], [1, -7]]} | layout
    layout = {name: torch.tensor(value) for name, value in layout.items()}
    if indices is None:
        chosen = card.run(
            functional.lightning_indexer, query, key, torch.ones(2, 1, 2), 2, **layout
        )
    else:
        chosen = torch.tensor([[indices], [indices]])
    return card.run(functional.sparse_attention, query, key, key, chosen, 0.3, **layout).out


@pytest.mark.parametrize("wild", [*WILD, 6])
def test_a_bad_key_index_is_skipped(running, wild):
    assert torch.equal(attend(running, [1, 2, wild]), attend(running, [1, 2, -1]))
    torch.testing.assert_close(attend(running, [wild, 1, 2]), attend(running, [1, 2, -1]))


@pytest.mark.parametrize("wild", [*WILD, 9])
@pytest.mark.parametrize("what", ["key_lengths", "query_lengths", "block_table"])
def test_a_bad_length_or_block_gives_its_sequence_nan(running, what, wild):
    bad = {"key_lengths": [wild, 3], "query_lengths": [wild, 1], "block_table": [[2, wild], [1, 0]]}
    out = attend(running, None, **{what: bad[what]})
    assert out[0].isnan().all()
    assert torch.equal(out[1], attend(running, None)[1])


@pytest.mark.parametrize("ends", BAD_LISTS, ids=str)
@pytest.mark.parametrize("what", ["query_lengths", "key_lengths"])
def test_bad_ends_of_packed_sequences_give_nan(running, what, ends):
    layout = dict.fromkeys(["query_lengths", "key_lengths"], torch.tensor([1, 2, 5]))
    query, key, indices = torch.randn(5, 1, 16), torch.randn(5, 16), torch.zeros(5, 1).long()
    layout[what] = torch.tensor(ends)
    out = running.run(functional.sparse_attention, query, key, key, indices, 1.0, **layout).out
    assert out.isnan().any()


@pytest.mark.parametrize("wild", [*WILD, 4])
@pytest.mark.parametrize("what", ["starts", "slots"])
def test_a_place_outside_the_cache_gives_nan_and_writes_nothing(running, what, wild):
    qkv, cache = running.put((torch.randn(3, 1, 1, 2, 8), torch.zeros(2, 1, 2, 4, 8)))
    places = {"starts": torch.tensor([0]), "slots": torch.tensor([0]), what: torch.tensor([wild])}
    assert functional.cached_rotary_attention(*qkv, *cache, **running.put(places)).isnan().all()
    assert not cache.any()


@pytest.mark.parametrize("wild", [*WILD, 4])
def test_a_token_without_a_page_is_dropped(running, wild):
    cache, values = running.put((torch.zeros(2, 2, 3), torch.ones(2, 1, 3)))
    table, starts = running.put((torch.tensor([[wild, 0], [1, 1]]), torch.tensor([0, wild])))
    functional.write_paged([cache], [values], table, starts)
    assert not cache.any()
