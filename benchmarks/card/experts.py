"""The expert pass, against bf16 and against the card's copy bandwidth."""

import torch

import qmoe
from benchmarks.card.timing import seconds
from qmoe import functional
from qmoe.formats._weight import map_tensors, tensors_of

# Experts, hidden size, an expert's inner size, and picks for each token.
SHAPES = {"Qwen3-30B-A3B": (128, 2048, 768, 8), "DeepSeek-V3": (256, 7168, 2048, 8)}
TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
ROUTINGS = 8  # taken in turn, so that the L2 cache does not hold the experts of a few tokens
BF16 = torch.bfloat16

# Microseconds for those tokens on an H200, at Qwen3's shape, of bare kernels with these tiles. They
# had no checks, biases or ragged sizes, and did not round activations for w4a8 and w8a8.
BARE = {
    "w4a8": (17, 36, 78, 109, 163, 341, 948),
    "w4a16-g128": (17, 33, 71, 99, 165, 347, 907),
    "mxfp4": (19, 38, 85, 124, 166, 332, 960),
    "w8a8": (20, 49, 109, 160, 183, 334, 891),
    "w8a8-token": (21, 47, 107, 157, 176, 249, 603),
    "fp8a8": (22, 47, 111, 169, 184, 349, 976),
}
SCHEMES = (*BARE, "fp8", "nvfp4")


def routings(shape, tokens: int, device: str) -> list:
    count, hidden, _, top_k = shape
    x = torch.randn(tokens, hidden, device=device).to(BF16)
    scores = torch.rand(ROUTINGS if tokens <= 64 else 1, tokens, count, device=device)
    return [(x, best.indices, best.values) for best in (each.topk(top_k) for each in scores)]


def bf16_seconds(floats, cases, span: float) -> tuple[float, float]:
    """Of the whole pass, which has qmoe's sorting and mixing, and of its two matmuls alone."""
    count, graphed = (
        len(floats[0]),
        not floats[0].is_cuda or torch.cuda.get_device_capability()[0] in (9, 10),
    )

    def whole(x, ids, mixing):
        rows, ends, places = functional.sort_by_expert(x, ids, count)
        h = functional.swiglu(torch._grouped_mm(rows, floats[0].mT, ends := ends.int()))
        functional.unsort_and_mix(torch._grouped_mm(h, floats[1].mT, ends), places, mixing)
        return rows, h, ends

    def matmuls(rows, h, ends):
        torch._grouped_mm(rows, floats[0].mT, ends)
        torch._grouped_mm(h, floats[1].mT, ends)

    # Elsewhere it reads the group list on the host, which a graph cannot.
    sorted_cases = [whole(*case) for case in cases]
    return seconds(whole, cases, span, graphed), seconds(matmuls, sorted_cases, span, graphed)


def error_of(weights, case) -> float:
    found = functional.experts(*case, *weights).float()
    with qmoe.use_backend("torch"):
        expected = functional.experts(*case, *weights).float()
    return float((found - expected).norm() / expected.norm())


def measure(shape, schemes, token_counts, device: str, span: float) -> list[dict]:
    """Every expert is one matrix with its rows in another order, which is quick to quantize."""
    count, hidden, inner, _ = shape
    sizes = (2 * inner, hidden), (hidden, inner)
    one = [(torch.randn(1, n, k, device=device) * k**-0.5).to(BF16) for n, k in sizes]
    cases = {tokens: routings(shape, tokens, device) for tokens in token_counts}

    def repeated(tensor):
        data = tensor[0].view(torch.uint8)
        stack = data.new_empty((count, *data.shape))
        for e in range(count):
            stack[e] = data.roll(e, 0)
        return stack.view(tensor.dtype)

    floats = list(map(repeated, one))
    baseline = {tokens: bf16_seconds(floats, cases[tokens], span) for tokens in token_counts}
    del floats
    rows = []
    for scheme in schemes:
        weights = [map_tensors(functional.quantize_weight(w, scheme), repeated) for w in one]
        expert_bytes = sum(t.nbytes for w in weights for t in tensors_of(w).values()) / count
        for tokens, own in cases.items():
            # The speed of a wrong result is not worth printing. The definition is slow, though.
            if tokens in (token_counts[0], 16, token_counts[-1]):
                bound = 2**-5 if scheme.startswith("fp8a8") else 2**-6
                assert (error := error_of(weights, own[0])) < bound, (scheme, tokens, error)
            taken = seconds(functional.experts, [(*case, *weights) for case in own], span)
            touched = sum(len(case[1].unique()) for case in own) / len(own) * expert_bytes
            whole, matmuls = (other / taken for other in baseline[tokens])
            rows.append(
                {"scheme": scheme, "tokens": tokens, "seconds": taken, "rate": touched / taken}
                | {"whole": whole, "matmuls": matmuls}
            )
        del weights
    return rows


def report(rows: list[dict], bandwidth: float, bare: bool) -> str:
    lines = [
        "| Scheme | Tokens | Time | Of the copy bandwidth | Speed-up on bf16: pass, matmuls alone "
        "| Time, of bare kernels' on an H200 |",
        "|---|---|---|---|---|---|",
    ]
    for r in rows:
        known = dict(zip(TOKENS, BARE.get(r["scheme"], ()) if bare else (), strict=False))
        share = f"{r['seconds'] * 1e6 / known[r['tokens']]:.0%}" if r["tokens"] in known else ""
        lines.append(
            f"| `{r['scheme']}` | {r['tokens']} | {r['seconds'] * 1e6:,.0f} us | "
            f"{r['rate'] / bandwidth:.0%} | {r['whole']:.2f}x, {r['matmuls']:.2f}x | {share} |"
        )
    return "\n".join(lines)
