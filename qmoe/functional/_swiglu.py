"""SwiGLU, alone and with int8 quantization of its result."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from qmoe.functional._checks import FLOATS, INDICES, check, check_rank, check_rows, group_slices
from qmoe.functional._op import define_op
from qmoe.functional._quantize import quantize_rows
from qmoe.kernels.cpu import _ops as ops


def swiglu(x: Tensor) -> Tensor:
    """``silu(gate) * up``, for ``x = [gate, up]`` of shape ``[..., 2I]``."""
    _check_halves(x)
    gate, up = x.chunk(2, dim=-1)
    return silu(gate) * up


def swiglu_quant(
    x: Tensor,
    group_list: Tensor | None = None,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    *,
    dynamic: bool = True,
) -> tuple[Tensor, Tensor]:
    """Quantize ``t = swiglu(x) * smooth_scales[g]`` to int8, where `g` is the row's group.

    Dynamic quantization is that of `quantize_activations`, per token. Static quantization gives
    ``clamp(round(t + offsets[g]))`` and a scale of 1. Either way a row that holds NaN or infinity
    gets zero codes and a NaN scale.

    Args:
        x: ``[..., 2I]``, the gate first. Leading dimensions count as rows.
        group_list: ``[G]``, where each group ends; None means one group. Rows after the last
            group are quantized without smoothing or offset.
        smooth_scales: ``[G, I]``.
        offsets: ``[G, I]``, for static quantization only.

    Returns:
        int8 codes ``[..., I]``, and fp32 dequant scales ``[...]``.
    """
    smooth_scales, offsets = (t if t is None else t.detach() for t in (smooth_scales, offsets))
    return _op(x.detach(), smooth_scales, offsets, group_list, dynamic)


def _check_halves(x: Tensor) -> tuple[int, ...]:
    *rows, both = check_rows("x", x)
    if both % 2:
        raise ValueError(f"x: expected shape [..., 2I], gate then up, got {list(x.shape)}")
    return (*rows, both // 2)


def _outputs(
    x: Tensor, smooth: Tensor | None, offsets: Tensor | None, ends: Tensor | None, dynamic: bool
) -> tuple[Tensor, Tensor]:
    *rows, inner = _check_halves(x)
    groups = 1 if ends is None else check_rank("group_list", ends, "G")[0]
    if groups == 0:
        raise ValueError("group_list: expected at least one group")
    check("group_list", ends, (groups,), INDICES, x.device)
    for name, tensor in (("smooth_scales", smooth), ("offsets", offsets)):
        if tensor is not None and tensor.ndim == 2 and tensor.shape[0] != groups:
            raise ValueError(
                f"group_list: expected shape [{tensor.shape[0]}], an end for each row of {name}, "
                f"got {None if ends is None else list(ends.shape)}"
            )
        check(name, tensor, (groups, inner), FLOATS, x.device)
    if dynamic and offsets is not None:
        raise ValueError("offsets: expected None, since dynamic quantization is symmetric")
    return x.new_empty((*rows, inner), dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)


def _definition(
    x: Tensor, smooth: Tensor | None, offsets: Tensor | None, ends: Tensor | None, dynamic: bool
) -> tuple[Tensor, Tensor]:
    t = swiglu(x.float().contiguous())
    rows = t.view(-1, t.shape[-1])
    for g, run in enumerate([slice(None)] if ends is None else group_slices(ends, len(rows))):
        if smooth is not None:
            rows[run] *= smooth[g]
        if offsets is not None:
            rows[run] += offsets[g]
    if dynamic:
        return quantize_rows(t)
    finite = t.isfinite().all(-1)
    codes = torch.where(finite[..., None], t.round().clamp(-128, 127), 0)
    return codes, torch.where(finite, 1.0, torch.nan)


_op = define_op(
    "swiglu_quant",
    "Tensor x, Tensor? smooth_scales, Tensor? offsets, Tensor? group_list, bool dynamic",
    returns="(Tensor, Tensor)",
    outputs=_outputs,
    definition=_definition,
    kernel=ops.swiglu_quant,
    differentiable=False,
)
