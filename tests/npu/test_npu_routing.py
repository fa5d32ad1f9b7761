"""Ascend's routing operators against plain loops."""

import itertools
import math

import pytest
import torch

from qmoe import npu
from qmoe.formats import decode_hifloat8

T = torch.tensor
# Of 6 experts, 2 and 5 are idle. The ids -1 and 6 drop their picks.
IDS = T([[3, 0], [0, 1], [4, 3], [6, 6], [3, -1], [1, 0], [3, 4]], dtype=torch.int32)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def same(actual, expected, dtype=None):
    expected = torch.as_tensor(expected, dtype=dtype).reshape(actual.shape)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def picks_of(ids, experts):
    """For each expert, the numbers of its picks."""
    return [[p for p, chosen in enumerate(ids.flatten().tolist()) if chosen == e] for e in experts]


def rows_of(x, picks, size):
    """None stands for padding."""
    rows = x.new_zeros(size, *x.shape[1:])
    for row, pick in enumerate(picks[:size]):
        if pick is not None:
            rows[row] = x[pick // 2]
    return rows


def index_of(picks, count):
    return [picks.index(p) if p in picks else -1 for p in range(count)]


def best(values, count, among=None):
    return sorted(among or range(len(values)), key=lambda i: (-values[i], i))[:count]


def scores_of(logits, norm_type):
    if norm_type == 0:
        return [math.exp(v) / sum(map(math.exp, logits)) for v in logits]
    if norm_type == 1:
        return [1 / (1 + math.exp(-v)) for v in logits]
    return [math.sqrt(math.log1p(math.exp(v))) for v in logits]


@pytest.mark.parametrize(("norm_type", "renorm"), [(0, 0), (0, 1), (1, 0), (2, 0)])
@pytest.mark.parametrize(("groups", "mode"), [(1, 1), (4, 0), (4, 1)])
def test_gating_top_k(backend, norm_type, renorm, groups, mode):
    x, bias, size, kept = torch.randn(9, 12), torch.randn(12) / 8, 12 // groups, min(groups, 2)
    y, ids, scores = npu.npu_moe_gating_top_k(
        x,
        3,
        bias=bias,
        k_group=kept,
        group_count=groups,
        group_select_mode=mode,
        renorm=renorm,
        norm_type=norm_type,
        routed_scaling_factor=2.5,
        eps=0.01,
    )
    for t, logits in enumerate(x.tolist()):
        s = scores_of(logits, norm_type)
        ranks = [a + b for a, b in zip(s, bias.tolist(), strict=True)]
        worth = [sum(sorted(ranks[e : e + size])[-mode - 1 :]) for e in range(0, 12, size)]
        chosen = best(ranks, 3, [e for e in range(12) if e // size in best(worth, kept)])
        total = sum(s[e] for e in chosen) + 0.01 if norm_type or renorm else 1
        same(ids[t], chosen, torch.int32)
        torch.testing.assert_close(y[t], T([2.5 * s[e] / total for e in chosen]))
        torch.testing.assert_close(scores[t], T(s))


def test_ties_go_to_the_lower_id(backend):
    x = T([[0.0, 1, 0, 1, 1, 0, 0, 1]]).bfloat16()
    y, ids, scores = npu.npu_moe_gating_top_k(x, 5)
    assert (y.dtype, scores.dtype) == (torch.bfloat16, torch.float32)
    assert ids.tolist() == npu.npu_moe_gating_top_k_softmax(x, k=5)[1].tolist() == [[1, 3, 4, 7, 0]]
    assert npu.npu_moe_gating_top_k(x, 3, k_group=2, group_count=4)[1].tolist() == [[1, 3, 0]]


def test_gating_by_a_table_and_its_gradient(backend):
    x, table = torch.randn(3, 4, requires_grad=True), T([[3, 0], [1, 2]])
    y, ids, _ = npu.npu_moe_gating_top_k(x, 2, input_ids=T([1, 0, 1]), tid2eid=table, norm_type=1)
    same(ids, [[1, 2], [3, 0], [1, 2]], torch.int32)
    for weights, chosen in ((y, ids), npu.npu_moe_gating_top_k(x, 2, norm_type=1)[:2]):
        scores = x.sigmoid().gather(1, chosen.long())
        expected = scores / scores.sum(1, keepdim=True)
        torch.testing.assert_close(weights, expected)
        gradients = (torch.autograd.grad(w[:, 0].sum(), x) for w in (weights, expected))
        torch.testing.assert_close(*gradients)


def test_gating_top_k_softmax(backend):
    x, finished = torch.randn(2, 3, 5), T([[False, True, False], [False] * 3])
    y, ids, numbers = npu.npu_moe_gating_top_k_softmax(x, finished, 2)
    for b, t in itertools.product(range(2), range(3)):
        s = scores_of(x[b, t].tolist(), 0)
        same(ids[b, t], [5, 5] if finished[b, t] else best(s, 2), torch.int32)
        same(numbers[b, t], [3 * b + t, 6 + 3 * b + t], torch.int32)
        torch.testing.assert_close(y[b, t], T(sorted(s)[:-3:-1]))


@pytest.mark.parametrize(("first", "end", "active"), [(0, 6, -1), (1, 4, 0), (1, 5, 3), (2, 3, 99)])
def test_init_routing_v2(backend, first, end, active):
    x, scale, groups = torch.randn(7, 5).half(), torch.rand(7), picks_of(IDS, range(first, end))
    picks, counts = list(itertools.chain(*groups)), list(map(len, groups))
    size = min(active, 14) if active > 0 else 14
    pairs = [[e, n] for e, n in enumerate(counts, first) if n]
    lists = list(itertools.accumulate(counts)), counts, pairs + [[0, 0]] * (6 - len(pairs))
    options = {"active_num": active, "expert_num": 6, "active_expert_range": [first, end]}
    for kind, expected in enumerate(lists):
        rows, index, group_list, scales = npu.npu_moe_init_routing_v2(
            x, IDS, scale=scale, expert_tokens_num_type=kind, **options
        )
        same(rows, rows_of(x, picks, size))
        same(scales, rows_of(scale, picks, size))
        same(index, index_of(picks, 14), torch.int32)
        assert group_list.dtype == torch.int64
        assert group_list.tolist() == expected
    index = npu.npu_moe_init_routing_v2(x, IDS, row_idx_type=1, **options)[1]
    same(index[: len(picks)], picks, torch.int32)


@pytest.mark.parametrize("capacity", [0, 1, 3])
@pytest.mark.parametrize("smooth_rows", [0, 1, 6])
def test_dynamic_int8_with_and_without_a_capacity(backend, capacity, smooth_rows):
    x, smooth, groups = torch.randn(7, 40), torch.rand(smooth_rows, 40), picks_of(IDS, range(6))
    codes, index, counts, scales = npu.npu_moe_init_routing_v2(
        x,
        IDS,
        scale=smooth if smooth_rows else None,
        expert_capacity=capacity,
        expert_num=6,
        drop_pad_mode=int(capacity > 0),
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        quant_mode=1,
    )
    same(counts, list(map(len, groups)))
    assert (codes.shape, codes.dtype) == ((6, capacity, 40) if capacity else (14, 40), torch.int8)
    groups = [[*group, *[None] * 3][:capacity] for group in groups] if capacity else groups
    picks = list(itertools.chain(*groups))
    same(index, index_of(picks, 14), torch.int32)
    exact = rows_of(x, picks, len(scales))
    for row, pick in enumerate(picks):
        if smooth_rows and pick is not None:
            exact[row] *= smooth[IDS.flatten()[pick] % smooth_rows]
    torch.testing.assert_close(scales, exact.abs().amax(1) / 127)
    assert ((codes.view(-1, 40) - (exact / scales[:, None]).nan_to_num()).abs() <= 0.5001).all()


def quantized(x, mode, **options):
    """The codes and scales of each token, which are sorted in reverse and then turned back."""
    ids = torch.arange(len(x)).flip(0)[:, None]
    rows, _, _, scales = npu.npu_moe_init_routing_v2(
        x, ids, expert_num=len(x), quant_mode=mode, **options
    )
    return [
        t.view(torch.uint8).unflatten(0, (len(x), -1)).flip(0).flatten(0, 1).view(t.dtype)
        for t in (rows, scales)
    ]


def test_static_modes_and_four_bits():
    x = T([[0.5, -3.0, 7.0, 1.0], [100.0, -100.0, 0.0, 1e6]])
    codes, scales = quantized(x, 0, scale=T([2.0]), offset=T([0.75]))
    same(codes, [[2, -5, 15, 3], [127, -128, 1, 127]], torch.int8)
    same(scales, [0.0, 0.0])
    same(decode_hifloat8(quantized(x, 6)[0]), [[0.5, -3, 7, 1], [96, -96, 0, math.inf]])
    codes = quantized(x, 7, scale=T([2.0]))[0]
    same(decode_hifloat8(codes), [[1.0, -6, 14, 2], [192, -192, 0, 32768]])
    codes, scales = quantized(T([[8.0, -1, 3, 0], [0, 0, 2, 1]]), 8)
    same(decode_hifloat8(codes) * scales[:, None], [[8.0, -1, 3, 0], [0, 0, 2, 1]])
    same(scales, [2**-12, 2**-14])
    codes, scales = quantized(T([[14.0, -2, 4, -14], [0, 7, 1, 2]]), 13, x_dtype=npu.int4)
    same(codes, [[0xF7, 0x92], [0x70, 0x21]], torch.uint8)
    same(scales, [2.0, 1.0])
    codes, scales = quantized(T([[14.0, -2, 3, 0], [0, 0.5, 1, -4]]), 9)
    same(codes, [[0xA7, 0x03], [0x10, 0xE2]], torch.uint8)
    same(scales, [[[128, 0]], [[127, 0]]], torch.uint8)


@pytest.mark.parametrize(
    ("modes", "block", "least", "shape"),
    [
        ((2, 3), 32, 0, (10,)),
        ((16, 17), 32, 1e-4, (10,)),
        ((4, 5), 128, 0, (3,)),
        ((14, 15), 128, 1e-4, (3,)),
        ((11, 12), 128, None, (2, 2)),
    ],
)
def test_fp8_modes(modes, block, least, shape):
    x = (torch.randn(3, 270) * T([[1e-6], [1.0], [99.0]])).bfloat16()
    for mode, dtype in zip(modes, (E5M2, E4M3), strict=True):
        codes, scales = quantized(x, mode)
        assert (codes.dtype, scales.shape[1:]) == (dtype, shape)
        assert scales.dtype == (torch.float8_e8m0fnu if block == 32 else torch.float32)
        for t, (b, start) in itertools.product(range(3), enumerate(range(0, 270, block))):
            values = x[t, start : start + block].float()
            scale = max(float(values.abs().max()), least or 0) / torch.finfo(dtype).max
            scale = scale if least is None else 2.0 ** math.ceil(math.log2(scale))
            assert float(scales[t].float().flatten()[b]) == pytest.approx(scale, rel=1e-6, abs=0)
            # No other code is nearer.
            found, exact = codes[t, start : start + block].float(), values / scale
            nearest = exact.to(dtype).float()
            assert ((found - exact).abs() <= (nearest - exact).abs() + 1e-6 * exact.abs()).all()


@pytest.mark.parametrize(
    ("dtype", "x_dtype", "pairs"), [(E4M3, E4M3, 1), (torch.uint8, npu.float4_e2m1fn_x2, 2)]
)
def test_mx_codes_are_sorted_with_their_scales(backend, dtype, x_dtype, pairs):
    x, scale = (torch.randint(99, s, dtype=torch.uint8) for s in [(3, 64), (3, pairs, 2)])
    given = scale.view(torch.float8_e8m0fnu).flatten(1)
    codes, scales = quantized(x.view(dtype), -1, scale=given, x_dtype=x_dtype)
    assert (codes.dtype, scales.shape) == (dtype, scale.shape)
    same(codes.view(torch.uint8), x)
    same(scales, scale)


@pytest.mark.parametrize("active", [7, 2])
def test_the_first_version_and_back(backend, active):
    x, ids, weights = torch.randn(7, 5), IDS % 7, torch.rand(7, 2)
    numbers = npu.npu_moe_gating_top_k_softmax(x, k=2)[2]
    rows, index, in_order = npu.npu_moe_init_routing(x, numbers, ids, active)
    picks = list(itertools.chain(*picks_of(ids, range(7))))
    same(rows, rows_of(x, picks, 2 * active))
    same(index, [picks.index(2 * t + j) for j in range(2) for t in range(7)], torch.int32)
    same(in_order, sorted(ids.flatten().tolist()), torch.int32)
    same(npu.npu_moe_compute_expert_tokens(in_order, 6), [3, 5, 5, 9, 11, 11], torch.int32)
    y = npu.npu_moe_finalize_routing(rows, None, None, None, weights, index, None)
    kept = T(index_of(picks, 14)).view(7, 2) < 2 * active
    torch.testing.assert_close(y, x * (weights * kept).sum(1, keepdim=True))


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("weighted", [False, True])
def test_finalize_routing(backend, mode, weighted):
    rows, skips, bias = (torch.randn(s).bfloat16() for s in [(12, 5), (2, 7, 5), (6, 5)])
    scales, places = torch.rand(7, 2) if weighted else torch.ones(7, 2), torch.arange(14).view(7, 2)
    places[0, 1], rows[[1, 6, 7, 9]] = -1, torch.nan
    expected = skips.double().sum(0)
    for t, j in itertools.product(range(7), range(2)):
        if 0 <= places[t, j] < 12 and 0 <= IDS[t, j] < 6:
            expected[t] += scales[t, j] * (rows[places[t, j]].double() + bias[IDS[t, j]])
    rows, index = rows.view(6, 2, 5) if mode % 2 else rows, places if mode >= 2 else places.T
    y = npu.npu_moe_finalize_routing(
        rows, *skips, bias, scales if weighted else None, index.flatten(), IDS, mode, 2
    )
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.double(), expected, rtol=2**-8, atol=1e-6)  # one rounding


@pytest.mark.parametrize(("wanted", "size"), [(None, 14), (9, 9), (-3, 11), (-14, 0)])
@pytest.mark.parametrize("weighted", [False, True])
def test_permute_and_unpermute_with_gradients(backend, wanted, size, weighted):
    x, probs, ids, factors = torch.randn(7, 5), torch.rand(7, 2), IDS % 7, torch.randn(size, 5)
    probs[0, 0] = 0
    leaves = x.requires_grad_(), probs.requires_grad_()
    picks = list(itertools.chain(*picks_of(ids, range(7))))
    rows, index = npu.npu_moe_token_permute(x, ids, wanted)
    same(rows, rows_of(x, picks, size))
    same(index, index_of(picks, 14), torch.int32)
    y = npu.npu_moe_token_unpermute(rows * factors, index, probs if weighted else None)

    each = [x[p // 2] * (factors[r] if r < size else 0) for p, r in enumerate(index_of(picks, 14))]
    expected = torch.stack(each)
    expected = (expected.view(7, 2, 5) * probs[..., None]).sum(1) if weighted else expected
    torch.testing.assert_close(y, expected)
    grad = torch.randn_like(y)
    gradients = (torch.autograd.grad(out, leaves[: 1 + weighted], grad) for out in (y, expected))
    torch.testing.assert_close(*gradients)


def test_permuting_sums_its_gradient_in_fp32(backend):
    x = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    npu.npu_moe_token_permute(x, torch.arange(300)[None])[0].sum().backward()
    assert x.grad.item() == 300


def test_picks_of_other_ranks_never_reach_the_result(backend):
    x, probs, local = torch.randn(7, 5), torch.rand(7, 2), IDS == 2
    rows, index, _, _ = npu.npu_moe_init_routing_v2(
        x, IDS, expert_num=6, active_expert_range=[2, 3]
    )
    rows.fill_(torch.nan)
    same(npu.npu_moe_token_unpermute(rows, index, probs), torch.zeros(7, 5))
    # vllm-ascend turns -1 into row 1, and gives it no weight.
    same(npu.npu_moe_token_unpermute(rows, index.abs(), probs * local), torch.zeros(7, 5))


@pytest.mark.parametrize("mode", [-1, 1, 3, 5, 8, 9, 12, 13])
def test_no_tokens(backend, mode):
    x = torch.zeros(0, 64)
    y, ids, _ = npu.npu_moe_gating_top_k(x, 2, k_group=2, group_count=4)
    rows, index, ends, scales = npu.npu_moe_init_routing_v2(x, ids, expert_num=3, quant_mode=mode)
    assert (len(rows), len(index), ends.tolist(), len(scales)) == (0, 0, [0, 0, 0], 0)
    _, ids, numbers = npu.npu_moe_gating_top_k_softmax(x, k=2)
    rows, index, in_order = npu.npu_moe_init_routing(x, numbers, ids, 0)
    assert npu.npu_moe_compute_expert_tokens(in_order, 2).tolist() == [0, 0]
    assert npu.npu_moe_finalize_routing(rows, x, x, torch.ones(3, 64), y, index, ids).shape == (
        0,
        64,
    )
    assert npu.npu_moe_token_unpermute(*npu.npu_moe_token_permute(x, ids), y).shape == (0, 64)


def good_calls():
    x, rows, index, probs = torch.ones(7, 6), torch.ones(14, 6), torch.arange(14), torch.ones(7, 2)
    ids, by_table = IDS % 7, {"input_ids": torch.zeros(7).int(), "tid2eid": T([[0, 5]])}
    return {
        "gating_top_k": {"x": x, "k": 2} | by_table,
        "gating_top_k_softmax": {"x": x, "finished": x[:, 0] > 1, "k": 2},
        "init_routing": {"x": x, "row_idx": index.view(7, 2), "expert_idx": ids, "active_num": 7},
        "init_routing_v2": {"x": x, "expert_idx": IDS, "expert_num": 6, "scale": x[:, 0]},
        "compute_expert_tokens": {"sorted_expert_for_source_row": index, "num_expert": 14},
        "token_permute": {"tokens": x, "indices": ids},
        "token_unpermute": {"permuted_tokens": rows, "sorted_indices": index, "probs": probs},
        "finalize_routing": {
            "expanded_permuted_rows": rows,
            "skip1": x,
            "skip2": x,
            "bias": x,
            "scales": probs,
            "expanded_src_to_dst_row": index,
            "export_for_source_row": ids,
        },
    }


@pytest.mark.parametrize("op", good_calls())
def test_a_bad_tensor_is_named(op):
    function, good = getattr(npu, f"npu_moe_{op}"), good_calls()[op]
    function(**good)
    for name, value in good.items():
        if isinstance(value, torch.Tensor):
            for bad in (value.double(), value.flatten()[0], value.tolist()):
                with pytest.raises(
                    TypeError if type(bad) is list else ValueError, match=f"^{name}:"
                ):
                    function(**good | {name: bad})


PADDED = {"drop_pad_mode": 1, "expert_capacity": 2}


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        ("gating_top_k", {"k": 7}),
        ("gating_top_k", {"k": -1}),
        ("gating_top_k", {"k": 2**70}),
        ("gating_top_k", {"tid2eid": T([[0, 5]])[:0]}),
        ("gating_top_k", {"k": 3, "group_count": 3}),
        ("gating_top_k", {"group_count": 4}),
        ("gating_top_k", {"k_group": 2}),
        ("gating_top_k", {"norm_type": 3}),
        ("gating_top_k", {"bias": torch.ones(1)}),
        ("gating_top_k", {"input_ids": torch.arange(7)}),
        ("gating_top_k", {"input_ids": None}),
        ("gating_top_k", {"tid2eid": T([[0, 6]])}),
        ("gating_top_k_softmax", {"k": 7}),
        ("init_routing", {"row_idx": IDS % 7}),
        ("init_routing", {"row_idx": IDS + 14}),
        ("init_routing", {"expert_idx": IDS}),
        ("init_routing", {"active_num": -1}),
        ("init_routing_v2", {"expert_idx": IDS + 1}),
        ("init_routing_v2", {"expert_idx": IDS - 1}),
        ("init_routing_v2", {"expert_idx": IDS[:6]}),
        ("init_routing_v2", {"expert_num": -1}),
        ("init_routing_v2", {"expert_num": 2**40}),
        ("init_routing_v2", {"active_expert_range": [0, 2**40], "expert_num": -1}),
        ("init_routing_v2", {"active_expert_range": [3, 7]}),
        ("init_routing_v2", {"active_expert_range": [3, 3]}),
        ("init_routing_v2", {"active_expert_range": [0, 3]} | PADDED),
        ("init_routing_v2", {"active_num": 3} | PADDED),
        ("init_routing_v2", {"row_idx_type": 1} | PADDED),
        ("init_routing_v2", {"expert_capacity": 0, "drop_pad_mode": 1}),
        ("init_routing_v2", {"expert_capacity": 2**40, "drop_pad_mode": 1}),
        ("init_routing_v2", {"quant_mode": 10}),
        ("init_routing_v2", {"scale": torch.ones(5, 6), "quant_mode": 1}),
        ("init_routing_v2", {"offset": None, "scale": T([1.0]), "quant_mode": 0}),
        ("init_routing_v2", {"offset": T([1.0])}),
        ("init_routing_v2", {"x_dtype": npu.int4, "quant_mode": 1}),
        ("compute_expert_tokens", {"sorted_expert_for_source_row": T([1, 0])}),
        ("compute_expert_tokens", {"sorted_expert_for_source_row": T([15])}),
        ("token_permute", {"indices": IDS}),
        ("token_permute", {"num_out_tokens": -15}),
        ("token_permute", {"padded_mode": True}),
        ("token_unpermute", {"sorted_indices": torch.arange(14) + 1}),
        ("token_unpermute", {"sorted_indices": torch.arange(14) - 2}),
        ("token_unpermute", {"sorted_indices": T([14]), "probs": None}),
        ("token_unpermute", {"probs": torch.ones(7, 3)}),
        ("finalize_routing", {"expanded_src_to_dst_row": torch.arange(14) + 1}),
        ("finalize_routing", {"export_for_source_row": IDS + 2}),
        ("finalize_routing", {"export_for_source_row": None}),
        ("finalize_routing", {"k": 3}),
        ("finalize_routing", {"drop_pad_mode": 4}),
    ],
)
def test_a_bad_value_is_named(backend, op, changes):
    with pytest.raises(ValueError, match=f"^{next(iter(changes))}: "):
        getattr(npu, f"npu_moe_{op}")(**good_calls()[op] | changes)


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        ("gating_top_k", {"k": 2.0}),
        ("gating_top_k", {"eps": None}),
        ("gating_top_k_softmax", {"k": None}),
        ("init_routing", {"active_num": None}),
        ("init_routing_v2", {"active_num": 3.5}),
        ("init_routing_v2", {"expert_capacity": 1.25 * 2, "drop_pad_mode": 1}),
        ("init_routing_v2", {"active_expert_range": 3}),
        ("init_routing_v2", {"active_expert_range": [0, 6 / 2]}),
        ("init_routing_v2", {"x_dtype": [1]}),
        ("compute_expert_tokens", {"num_expert": 14.5}),
        ("token_permute", {"num_out_tokens": 2.0}),
        ("finalize_routing", {"k": "2"}),
    ],
)
def test_a_number_of_the_wrong_type_is_named(op, changes):
    with pytest.raises(TypeError, match=f"^{next(iter(changes))}: "):
        getattr(npu, f"npu_moe_{op}")(**good_calls()[op] | changes)


@pytest.mark.parametrize("wild", [-1, 2**32])
def test_bad_indices_that_cannot_be_read(wild):
    """Under a compiler, as on a GPU."""

    def unchecked(op, *arguments, **options):
        torch.compiler.reset()
        return torch.compile(op, fullgraph=True, backend="eager")(*arguments, **options)

    x, ids, numbers = torch.randn(3, 4), T([[1], [wild], [0]]), T([[0], [1], [2]])
    table = {"input_ids": T([wild, 1, 0]), "tid2eid": T([[2], [wild]])}
    weights, picks, _ = unchecked(npu.npu_moe_gating_top_k, x, 1, **table)
    assert weights.isnan().flatten().tolist() == [True, True, False]
    assert picks[2] == 2

    same(unchecked(npu.npu_moe_token_permute, x, ids)[0], x[[2, 0, 1]])
    rows, _, in_order = unchecked(npu.npu_moe_init_routing, x, numbers, ids, 3)
    same(rows, x[[2, 0, 1]])
    assert unchecked(npu.npu_moe_compute_expert_tokens, in_order, 2).tolist() == [1, 2]
    assert unchecked(npu.npu_moe_init_routing, x, ids, numbers, 3)[1].tolist() == [2, 0, -1]
    ends = unchecked(npu.npu_moe_compute_expert_tokens, T([wild, 0, 1]), 2)
    assert ends.tolist() == [-1, -1]


def test_the_collective_operators_point_to_distributed():
    with pytest.raises(AttributeError, match=r"not supported; use qmoe\.distributed"):
        _ = npu.npu_moe_distribute_dispatch_v2
    assert not hasattr(npu, "npu_nothing")
