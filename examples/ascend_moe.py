"""A W8A8 MoE layer written in Ascend's operators, checked against qmoe's fused layer."""

import argparse

import torch
from torch import Tensor, nn

from qmoe import npu as torch_npu  # on Ascend: import torch_npu
from qmoe.layers import QuantGroupedExperts


class AscendMoE(nn.Module):
    """Experts whose int8 weights are ``[E, K, N]``, with a scale for each output, ``[E, N]``."""

    def __init__(
        self, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, top_k: int
    ) -> None:
        super().__init__()
        self.num_experts, self.top_k = len(w13), top_k
        self.w13 = nn.Buffer(torch_npu.npu_format_cast(w13, torch_npu.Format.FRACTAL_NZ))
        self.w2 = nn.Buffer(torch_npu.npu_format_cast(w2, torch_npu.Format.FRACTAL_NZ))
        self.w13_scale, self.w2_scale = nn.Buffer(w13_scale), nn.Buffer(w2_scale)

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(router_logits, None, self.top_k)
        weights = weights / weights.sum(-1, keepdim=True)

        # An int8 copy of each token for each of its experts, sorted by expert.
        rows, places, counts, row_scale = torch_npu.npu_moe_init_routing_v2(
            x,
            ids,
            expert_num=self.num_experts,
            active_expert_range=[0, self.num_experts],
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            quant_mode=1,
        )
        ends = counts.cumsum(0)
        rows, row_scale, _ = torch_npu.npu_grouped_matmul_swiglu_quant(
            rows, self.w13, ends, self.w13_scale, row_scale
        )
        (rows,) = torch_npu.npu_grouped_matmul(
            [rows],
            [self.w2],
            scale=[self.w2_scale.to(x.dtype)],
            per_token_scale=[row_scale],
            group_list=ends,
            split_item=2,
            group_type=0,
            output_dtype=x.dtype,
        )
        return torch_npu.npu_moe_token_unpermute(rows, places, weights)


def build(
    num_experts: int, hidden: int, intermediate: int, top_k: int
) -> tuple[AscendMoE, QuantGroupedExperts]:
    """Both layers, with the same random weights. qmoe keeps them as ``[E, N, K]``."""
    fused = QuantGroupedExperts.from_float(
        torch.randn(num_experts, 2 * intermediate, hidden) / hidden**0.5,
        torch.randn(num_experts, hidden, intermediate) / intermediate**0.5,
        "w8a8-token",
    )
    up, down = fused.gate_up_proj, fused.down_proj
    ascend = AscendMoE(
        up.weight.mT.contiguous(),
        up.antiquant_scale[..., 0].float(),
        down.weight.mT.contiguous(),
        down.antiquant_scale[..., 0].float(),
        top_k,
    )
    return ascend, fused


def run_fused(fused: QuantGroupedExperts, x: Tensor, router_logits: Tensor, top_k: int) -> Tensor:
    """The same step on qmoe's own layer."""
    best, ids = router_logits.topk(top_k)
    return fused(x, ids, best.softmax(-1))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--intermediate", type=int, default=512)
    args = parser.parse_args()

    torch.manual_seed(0)
    ascend, fused = build(args.experts, args.hidden, args.intermediate, args.top_k)
    x = torch.randn(args.tokens, args.hidden, dtype=torch.bfloat16)
    router_logits = torch.randn(args.tokens, args.experts)
    y, expected = ascend(x, router_logits), run_fused(fused, x, router_logits, args.top_k)

    # Ascend's form rounds the second scales and each expert's result to bf16, whose step is 0.8%.
    error = (y.float() - expected.float()).norm() / expected.float().norm()
    print(f"The two layers' results differ by {error:.2%}.")
    if not error < 0.01:
        raise SystemExit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
