"""The whole expert pass of an MoE layer."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_rank
from qmoe._runtime.devices import on_gpu
from qmoe._runtime.memory import new_result
from qmoe.formats import Weight, codes_of, in_features, maps_input
from qmoe.functional._activation import activate, check_activation
from qmoe.functional._checks import check_expert_ids, check_picks, picks_as_rows
from qmoe.functional._fp8 import rounds_apart
from qmoe.functional._grouped import grouped_linear
from qmoe.functional._input_map import check_map, mapped, split_map
from qmoe.functional._op import Gradients, define_op
from qmoe.functional._outer import grouped_outer
from qmoe.functional._probes import Values, like, rows_like, small, weight_like
from qmoe.functional._sliced import sliced_linear
from qmoe.functional._sort import sort_by_expert
from qmoe.functional._stepwise import dtype_between_steps, stepwise_experts
from qmoe.functional._swiglu import NO_CLAMP, SwiGLUClamp
from qmoe.functional._weights import (
    check_weight,
    check_width,
    project,
    rounded_input,
    unstack,
)
from qmoe.kernels import ops, sorts_picks


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Weight,
    down: Weight,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    clamp: SwiGLUClamp | None = None,
    activation: str = "silu",
    gated: bool = True,
) -> Tensor:
    """``y[t] = sum_j expert_weights[t, j] * down[e](h)``, with all the experts in one call.

    Here ``e = expert_ids[t, j]``, and ``h = activation(gate[e](x[t])) * up[e](x[t])``, or without a
    gate ``h = activation(up[e](x[t]))``. Each projection quantizes its input as its scheme says,
    and everything between them stays in fp32.

    Args:
        x: ``[..., H]``.
        expert_ids: ``[..., k]``. An id of `E` or more means "skip"; a negative one raises,
            except on a GPU, where it is skipped too.
        expert_weights: ``[..., k]``.
        gate_up: ``[E, 2I, H]``, the gate's rows first; ``[E, I, H]`` without a gate.
        down: ``[E, H, I]``.
        gate_up_bias, down_bias: ``[E, 2I]`` (or ``[E, I]``) and ``[E, H]``.
        clamp: as for `swiglu`; only with gated SiLU.
        activation: "silu", "gelu", "gelu_tanh" or "relu2" (the square of ReLU).
        gated: whether `gate_up` holds a gate.
    """
    check_activation(activation, gated, clamp)
    form = activation, bool(gated), clamp or NO_CLAMP
    a = _Arguments(x, expert_ids, expert_weights, gate_up, down, gate_up_bias, down_bias, *form)
    if (maps_input(gate_up) or maps_input(down)) and on_gpu(x.device):
        return _in_steps(a)
    if rounds_apart(gate_up, x.device) or rounds_apart(down, x.device):
        return _in_steps(a)
    return _op(a)


class _Arguments(NamedTuple):
    x: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    gate_up: Weight
    down: Weight
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str
    gated: bool
    clamp: SwiGLUClamp

    def activate(self, h: Tensor) -> Tensor:
        clamp = None if self.clamp == NO_CLAMP else self.clamp
        return activate(h, self.activation, self.gated, clamp)


def _in_steps(a: _Arguments) -> Tensor:
    """The GPU's fused pass has no input maps, and the CPU's no FP8 activations."""

    def network(rows: Tensor, ends: Tensor) -> Tensor:
        h = a.activate(grouped_linear(rows, a.gate_up, ends, a.gate_up_bias))
        return grouped_linear(h, a.down, ends, a.down_bias)

    count = _checked_sizes(a)[0]
    y = stepwise_experts(a.x.float(), a.expert_ids, a.expert_weights, count, network)
    return y.to(a.x.dtype)


def _checked_sizes(a: _Arguments) -> tuple[int, int, int]:
    """The number of experts, and the rows and columns of each one's `gate_up`."""
    hidden, rows = check_width(a.x, a.gate_up), (2 if a.gated else 1) * in_features(a.down)
    shape = check_rank("gate_up", codes_of(a.gate_up), "E", "2I" if a.gated else "I", "H")
    if shape[1] != rows:
        raise ValueError(
            f"gate_up: expected shape [E, {rows}, H] to match down, got {list(a.gate_up.shape)}"
        )
    check_picks(a.x, a.expert_ids, a.expert_weights)
    return shape[0], rows, hidden


def _outputs(a: _Arguments) -> Tensor:
    (count, rows, hidden), device = _checked_sizes(a), a.x.device
    for name, mapping, bias, n, parts in (
        ("gate_up", a.gate_up, a.gate_up_bias, rows, 2 if a.gated else 1),
        ("down", a.down, a.down_bias, hidden, 1),
    ):
        weight, input_map = split_map(mapping)
        check_weight(name, weight, (count, n), device)
        check(f"{name}_bias", bias, (count, n), FLOATS, device)
        check_map(name, input_map, (count,), in_features(weight), device, most=parts)
    return new_result(a.x, a.x.shape)


def _project(rows: Tensor, matrix: Weight, bias: Tensor | None, e: int) -> Tensor:
    """Through one expert's matrix, whose gate and up may have an input map each."""
    matrix, input_map = split_map(matrix)
    parts = max(input_map.parts, 1)
    pieces = [project(mapped(rows, input_map, p), matrix).chunk(parts, 1)[p] for p in range(parts)]
    return torch.cat(pieces, 1) if bias is None else torch.cat(pieces, 1) + bias[e]


def _definition(a: _Arguments) -> Tensor:
    check_expert_ids(a.expert_ids)
    tokens, ids, mixing = picks_as_rows(a.x.float(), a.expert_ids, a.expert_weights)
    gate_ups, downs, y = unstack(a.gate_up), unstack(a.down), torch.zeros_like(tokens)
    for e in map(int, ids[ids < len(downs)].unique()):
        token, pick = torch.where(ids == e)
        h = a.activate(_project(tokens[token], gate_ups[e], a.gate_up_bias, e))
        answer = _project(h, downs[e], a.down_bias, e)
        y.index_add_(0, token, answer * mixing[token, pick, None].float())
    return y.reshape(a.x.shape)


def _kernel(out: Tensor, a: _Arguments) -> None:
    routed, biases = (a.x, a.expert_ids, a.expert_weights), (a.gate_up_bias, a.down_bias)
    ops.experts(out, *routed, a.gate_up, a.down, biases, a.activation, a.gated, a.clamp)


def _probe(a: _Arguments) -> _Arguments:
    """It has as many experts as a token picks, so that its tokens are each one's rows."""
    count = a.down.shape[0]
    hidden, inner = (small(size, a.gate_up, a.down) for size in a.down.shape[1:])
    picks, top_k, width = a.expert_ids.numel(), a.expert_ids.shape[-1], inner * (1 + a.gated)
    tokens = max(rows_like(picks, count), 4) if sorts_picks(picks, top_k, count) else 1
    count = max(top_k, 1)
    ids: Any = Values((tokens, top_k), a.expert_ids.dtype, count - 1)
    return a._replace(
        x=like(a.x, tokens, hidden),
        expert_ids=ids,
        expert_weights=like(a.expert_weights, tokens, top_k),
        gate_up=weight_like(a.gate_up, count, width, hidden),
        down=weight_like(a.down, count, hidden, inner),
        gate_up_bias=like(a.gate_up_bias, count, width),
        down_bias=like(a.down_bias, count, hidden),
    )


def _gradient(grad: Tensor, wanted: Collection[str], a: _Arguments) -> Gradients:
    """The pass again, step by step and then backwards, so that nothing of it had to be kept."""
    if maps_input(a.gate_up) or maps_input(a.down):
        return {}  # the definition knows the input maps
    tokens, ids, mixing = picks_as_rows(a.x, a.expert_ids, a.expert_weights)
    rows, ends, places = sort_by_expert(tokens, ids, a.down.shape[0])
    pick_of_row = places.flatten().argsort()
    dy = grad.reshape(tokens.shape)[pick_of_row // max(ids.shape[-1], 1)]
    share, fp32 = mixing.flatten()[pick_of_row, None].float(), torch.float32

    between = dtype_between_steps(a.x)
    z = grouped_linear(rows, a.gate_up, ends, a.gate_up_bias, out_dtype=between).float()
    h, pull_back = torch.func.vjp(a.activate, z)[:2]
    dh = sliced_linear(dy, a.down, ends, transposed=True)
    (dz,) = pull_back(dh * share)

    found = {}
    if "x" in wanted:
        found["x"] = sliced_linear(dz.to(between), a.gate_up, ends, transposed=True)[places].sum(1)
    if "expert_weights" in wanted:
        per_row = (dh * rounded_input(h, a.down)).sum(1)
        if a.down_bias is not None:
            per_row += grouped_linear(dy, a.down_bias[:, None], ends, out_dtype=fp32)[:, 0]
        found["expert_weights"] = per_row[places]
    if "gate_up" in wanted and isinstance(a.gate_up, Tensor):
        found["gate_up"] = grouped_outer(dz, rows, ends, out_dtype=a.gate_up.dtype)
    if "down" in wanted and isinstance(a.down, Tensor):
        found["down"] = grouped_outer(dy, h * share, ends, out_dtype=a.down.dtype)
    if "gate_up_bias" in wanted:
        found["gate_up_bias"] = grouped_outer(torch.ones_like(share), dz, ends, out_dtype=fp32)
    if "down_bias" in wanted:
        found["down_bias"] = grouped_outer(share, dy, ends, out_dtype=fp32)
    return found


_op = define_op(
    "experts",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    probe=_probe,
    gradient=_gradient,
)
