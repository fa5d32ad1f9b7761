"""The operators of qmoe.npu, each beside the fastest of several plain PyTorch forms.

All forms start from the same tensors, are checked to agree, and take turns within each round.

    python benchmarks/operators.py
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import silu

from qmoe import functional, layers, npu
from qmoe._runtime.devices import on_gpu

Forms = dict[str, Callable[[], Tensor]]  # qmoe's comes first
Case = tuple[str, Forms]


def codes(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def swiglu_cases(shrink: int) -> Iterator[Case]:
    rows = 576 // shrink
    x, smooth = torch.randn(8, rows, 2048), torch.randn(8, 1024)
    options = {"smooth_scales": smooth, "group_index": rows * torch.arange(1, 9), "quant_mode": 1}

    def plain(x: Tensor, smooth: Tensor) -> Tensor:
        t = silu(x[..., 1024:]).mul_(x[..., :1024]).mul_(smooth)
        return t.mul_(127 / t.abs().amax(-1, keepdim=True)).round_().to(torch.int8)

    def in_pieces() -> Tensor:
        return torch.cat([plain(p, s) for g, s in zip(x, smooth, strict=True) for p in g.split(96)])

    forms = {
        "qmoe": lambda: npu.npu_swiglu_quant(x.flatten(0, 1), **options)[0],
        "whole": lambda: plain(x, smooth[:, None]),
        "96 rows at a time": in_pieces,
    }
    yield f"SwiGLU quantization, {8 * rows} x 2048", forms


def grouped_case(rows: int, size: int) -> Case:
    x, weight = codes(32, rows // 32, size), codes(32, size, size)
    scale, token_scale = torch.rand(32, size) / 1e3, torch.rand(32, rows // 32)
    options = {
        "per_token_scale": token_scale.flatten(),
        "group_list": torch.full((32,), rows // 32),
    }
    buffer = torch.empty(size, size)

    def by_expert(product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        parts = zip(x, weight, scale, token_scale, strict=True)
        return torch.cat([(product(a, w) * s * t[:, None]).half() for a, w, s, t in parts])

    forms = {
        "qmoe": lambda: npu.npu_quant_gmm_v2(x.flatten(0, 1), weight, scale, **options),
        "fp32 by expert": lambda: by_expert(lambda a, w: a.float() @ buffer.copy_(w)),
        "fp32 bmm": lambda: (
            x.float() @ weight.float() * scale[:, None] * token_scale[..., None]
        ).half(),
    }
    if on_gpu(x.device):
        forms["bf16 bmm"] = lambda: (
            x.bfloat16() @ weight.bfloat16() * scale[:, None] * token_scale[..., None]
        ).half()
    elif rows < 1000:  # without VNNI it is far too slow to be worth the wait beyond that
        forms["`_int_mm`"] = lambda: by_expert(torch._int_mm)
    return f"int8 grouped matmul, 32 x {size} x {size}, {rows} rows", forms


def linear_case(rows: int, k: int, n: int, k_first: bool, rounded: bool = True) -> Case:
    """With `rounded` False the other forms skip the fp16 rounding of W, and so fail case C1."""
    x, weight = torch.randn(rows, k).half(), codes(k, n) if k_first else codes(n, k).T
    scale, offset = (torch.randn(2, n) / 16).half()

    def product(a: Tensor, w: Tensor, s: Tensor, o: Tensor) -> Tensor:
        if rounded:
            return a @ w.half().add_(o).mul_(s).to(a.dtype)
        return (a @ w.to(a.dtype)).addr_(a.sum(1), o.to(a.dtype)).mul_(s)

    def plain(pieces: int, dtype: torch.dtype) -> Tensor:
        a = x.to(dtype)
        if k_first:
            parts = zip(a.chunk(pieces, 1), weight.chunk(pieces), strict=True)
            return sum(product(*part, scale, offset).float() for part in parts).half()
        parts = zip(*(t.chunk(pieces, -1) for t in (weight, scale, offset)), strict=True)
        return torch.cat([product(a, *part) for part in parts], 1).half()

    forms = {"qmoe": lambda: npu.npu_weight_quant_batchmatmul(x, weight, scale, offset)}
    for dtype in (torch.float32, torch.float16)[: 2 if rows == 1 or on_gpu(x.device) else 1]:
        for pieces in (1, 8, 26, 104) if rows == 1 else (1, 4):
            forms[f"fp{dtype.itemsize * 8}, {pieces} piece{'s' * (pieces > 1)}"] = partial(
                plain, pieces, dtype
            )
    layout = "[K, N]" if k_first else "[N, K]"
    title = f"Weight-only linear, {layout}, {rows:,} row{'s' * (rows > 1)}"
    return title + ("" if rounded else ", against unrounded W"), forms


def accumulation_case(k: int, n: int) -> Case:
    x, dy, ends = torch.rand(1024, k).half(), torch.rand(1024, n).half(), torch.tensor([500, 1024])
    ours, theirs, narrow = torch.zeros(3, 2, k, n)

    def fused() -> Tensor:
        npu.npu_groupmatmul_add_fp32(x, dy, ends, ours)
        return ours

    def plain() -> Tensor:
        for grad, run in zip(theirs, (slice(500), slice(500, None)), strict=True):
            grad.addmm_(x[run].float().T, dy[run].float())
        return theirs

    def in_fp16() -> Tensor:
        for grad, run in zip(narrow, (slice(500), slice(500, None)), strict=True):
            grad.add_(x[run].T @ dy[run])
        return narrow

    forms = {"qmoe": fused, "fp32 `addmm_`": plain}
    if on_gpu(x.device):
        forms["fp16 product, rounded"] = in_fp16
    return f"Gradient accumulation, 1024 x {k} x {n}", forms


def indexer_case(queries: int, keys: int) -> Case:
    query, key, count = codes(1, queries, 64, 128), codes(1, keys, 1, 128), min(2048, keys // 2)
    weights, q_scale, k_scale = (
        torch.rand(1, queries, 64),
        torch.rand(1, queries, 64),
        torch.rand(1, keys, 1),
    )

    def fused() -> Tensor:
        tensors = query, key, weights, q_scale, k_scale
        return npu.npu_quant_lightning_indexer(*tensors, 0, 0, sparse_count=count, sparse_mode=0)

    def plain(query_step: int, key_step: int) -> Tensor:
        wide, best = key[0, :, 0].float(), []
        for q, w in zip(
            query[0].split(query_step), (weights * q_scale)[0].split(query_step), strict=True
        ):
            parts = [w[:, None] @ (q.float() @ part.T).relu_() for part in wide.split(key_step)]
            best.append(torch.cat(parts, -1).mul_(k_scale.flatten()).topk(count).indices)
        return torch.cat(best)

    forms = {
        "qmoe": fused,
        "fp32 by query": lambda: plain(1, keys),
        "fp32 in tiles": lambda: plain(8, 2048),
    }
    if on_gpu(query.device):
        forms["fp32 by 64 queries"] = lambda: plain(64, keys)
    return (
        f"Indexer, 64 x 128, {keys:,} keys, {queries:,} quer{'ies' if queries > 1 else 'y'}",
        forms,
    )


def decode_cases(tokens: int, shrink: int) -> Iterator[Case]:
    """One step of the whole layer, and the same with dense attention over the same cache."""
    config = layers.IndexerAttentionConfig(
        hidden_size=7168 // shrink, num_attention_heads=128 // shrink
    )
    layer = layers.QuantIndexerAttention.from_float(
        config, layers.QuantIndexerAttention(config, None)
    )
    cache, x = layers.PagedKVCache(tokens // 128 + 1), torch.randn(1, 1, config.hidden_size)
    for _ in range(tokens // 128):
        layer.extend(torch.randn(1, 128, config.hidden_size), cache[0])
    everything = torch.arange(tokens + 1, dtype=torch.int32).view(1, 1, -1)

    def step() -> Tensor:
        cache.truncate(tokens)
        return layer(x, cache[0])

    def in_torch(
        q: Tensor, key: Tensor, *_: Tensor, query_rope: Tensor, key_rope: Tensor, **__: Tensor
    ):
        latent, rope = (
            t.flatten(0, 1)[: tokens + 1] for t in (key, key_rope)
        )  # blocks are in order
        scores = (q[0, 0] @ latent.T).addmm_(query_rope[0, 0], rope.T).mul_(layer.scale)
        return functional.SparseAttentionResult((scores.softmax(-1) @ latent)[None, None], x, x)

    def dense(attend: Callable) -> Tensor:
        with (
            mock.patch.object(layer.indexer, "forward", return_value=everything),
            mock.patch.object(functional, "sparse_attention", attend),
        ):
            return step()

    title = f"QuantIndexerAttention decode step, {tokens:,} tokens"
    yield title, {"qmoe": step, "dense, fp32": partial(dense, in_torch)}
    own = {"qmoe": step, "dense, on qmoe's kernel": partial(dense, functional.sparse_attention)}
    yield title, own


def cases(shrink: int) -> dict[str, Callable[[], Iterator[Case]]]:
    keys, size = 32768 // shrink, 1024 // shrink
    return {
        "swiglu": lambda: swiglu_cases(shrink),
        "grouped": lambda: (grouped_case(rows, size) for rows in (64, 4096)),
        "linear": lambda: (
            linear_case(rows, 11264 // shrink, 1664 // shrink, k_first, rounded)
            for rows, rounded in ((1, True), (1, False), (size, True))
            for k_first in (False, True)
        ),
        "accumulation": lambda: iter([accumulation_case(4 * size, 2 * size)]),
        "indexer": lambda: (
            indexer_case(q, k) for q, k in ((1, keys), (1, 10 * keys), (2 * size, keys))
        ),
        "decode": lambda: (case for n in (keys, 10 * keys) for case in decode_cases(n, shrink)),
    }


def agree(ours: Tensor, theirs: Tensor) -> bool:
    ours, theirs = ours.flatten(), theirs.flatten()
    if ours.dtype == torch.int32:  # near ties may swap
        return bool((ours == theirs).float().mean() > 0.98)
    return bool((ours.float() - theirs.float()).norm() < 0.01 * theirs.float().norm())


def seconds(form: Callable[[], Tensor], repeats: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        form()
    wait()
    return (time.perf_counter() - start) / repeats


def report(title: str, forms: Forms, rounds: int, least: float) -> None:
    ours, *others = results = [form() for form in forms.values()]
    if "decode" not in title and not all(agree(ours, other) for other in others):
        raise RuntimeError(f"{title}: the forms disagree")
    del results, ours, others
    first = {name: seconds(form, 1) for name, form in forms.items()}
    fastest = min(t for name, t in first.items() if name != "qmoe")
    times = {name: [] for name, t in first.items() if name == "qmoe" or t < 4 * fastest}
    for _ in range(rounds):
        for name, found in times.items():
            found.append(seconds(forms[name], max(1, int(least / first[name]))))

    own = times.pop("qmoe")
    best = min(times, key=lambda name: median(times[name]))
    ratios = [b / a for a, b in zip(own, times[best], strict=True)]
    print(
        f"| {title} | {1e3 * median(own):,.3f} | {1e3 * median(times[best]):,.3f} ({best}) "
        f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |",
        flush=True,
    )


@torch.inference_mode()
def report_all(names: Sequence[str], device: str, shrink: int, rounds: int, least: float) -> None:
    print("| Case | qmoe, ms | Best other form, ms | Ratio (lowest to highest) |")
    print("|---|---|---|---|")
    for name in names:
        with torch.device(device):
            each = cases(shrink)[name]()
        while True:
            with torch.device(device):  # only while a case is made, since it slows every call
                case = next(each, None)
            if case is None:
                break
            report(*case, rounds, least)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=list(cases(1)), default=list(cases(1)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    shrink, least = (32, 0) if args.small else (1, 0.15)
    report_all(args.only, "cpu", shrink, args.rounds, least)


if __name__ == "__main__":
    main()
