"""The grouped matmul over lists of tensors, alone and followed by SwiGLU and quantization."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, can_read, check, check_choice, check_dtype, check_rank
from qmoe.functional import group_slices
from qmoe.npu._common import GroupList, check_integers, ends_of, ends_of_pairs, is_any, renaming
from qmoe.npu._dtypes import dtype_named
from qmoe.npu._floats import FP4
from qmoe.npu._operands import BYTE_FLOATS, INT4, Operand, is_mx, operand
from qmoe.npu._product import OUTPUTS, is_a8w4, multiply, per_row, sum_by_group

Tensors = Sequence[Tensor] | None
Matrices = tuple[Operand, Tensor | None]  # weights, and their bias


def listed(name: str, tensors: Tensors, count: int | None = None) -> Sequence[Tensor | None]:
    """A list of `count` tensors, where an absent or empty one is as many Nones."""
    if tensors is not None and not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name}: expected a list of tensors, got {type(tensors).__name__}")
    if not tensors:
        if count is None:
            raise ValueError(f"{name}: expected at least one tensor")
        return [None] * count
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a list of tensors, got a {type(tensor).__name__}")
    if count is not None and len(tensors) != count:
        raise ValueError(f"{name}: expected a list of {count} tensors, got {len(tensors)}")
    return tensors


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Tensors = None,
    scale: Tensors = None,
    offset: Tensors = None,
    antiquant_scale: Tensors = None,
    antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: GroupList = None,
    activation_input: Tensors = None,
    activation_quant_scale: Tensors = None,
    activation_quant_offset: Tensors = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: torch.dtype | int | None = None,
    x_dtype: torch.dtype | int | None = None,
    weight_dtype: torch.dtype | int | None = None,
    scale_dtype: torch.dtype | int | None = None,
    per_token_scale_dtype: torch.dtype | int | None = None,
) -> list[Tensor]:
    """``act(x[g] @ weight[g] + bias[g])`` for each group, in floats or from codes and scales.

    Args:
        x: one ``[M, K]`` tensor, sorted by group, or one for each group.
        weight: one ``[G, K, N]`` tensor, or a ``[K, N]`` for each group. The shapes below then
            lose their `G`.
        bias: ``[G, N]``. int32 is added before the scales, and a float after them. For int8 codes
            times int4 weights it is Ascend's correction, 8 times the scaled weight's sum along K.
        scale: the weight's, if `x` is quantized: ``[G, N]``, ``[G, K / group, N]``, or for MX
            ``[G, ceil(K / 64), N, 2]``.
        antiquant_scale, antiquant_offset: for a float `x`, ``W = (weight + offset) * scale``.
        per_token_scale: ``[M]``, ``[1]``, ``[G]`` unless G is M, or for MX
            ``[M, ceil(K / 64), 2]``.
        split_item: 0 and 1 give a tensor for each group, and 2 and 3 a list of one.
        group_type: 0 groups the rows, and -1 pairs each `x` with a weight. 2 groups the K of
            ``[M, K]`` and ``[K, N]``, and gives ``[G, M, N]`` or a list.
        group_list_type: `group_list` holds ends for 0, counts for 1, and rows of
            ``[group, count]`` for 2.
        act_type: 0 none, 1 ReLU, 2 tanh GELU, 3 erf GELU, 4 fast GELU, 5 SiLU.
        output_dtype: that of `x` by default. int32 gives exact sums, and takes no scales.
        x_dtype, weight_dtype, scale_dtype, per_token_scale_dtype: what bytes stand for.
        offset, activation_input, activation_quant_scale, activation_quant_offset: must be None.
        tuning_config: changes nothing here.
    """
    for name, reserved in (
        ("offset", offset),
        ("activation_input", activation_input),
        ("activation_quant_scale", activation_quant_scale),
        ("activation_quant_offset", activation_quant_offset),
    ):
        if isinstance(reserved, Tensor) or reserved:
            raise ValueError(f"{name}: not supported; expected None")
    modes = {
        "split_item": split_item,
        "group_type": group_type,
        "group_list_type": group_list_type,
        "act_type": act_type,
    }
    check_integers(**{name: mode for name, mode in modes.items() if mode is not None})
    check_choice("split_item", split_item or 0, (0, 1, 2, 3))
    check_choice("group_list_type", group_list_type or 0, (0, 1, 2))
    if isinstance(group_list, (list, tuple)) and group_type in (None, -1):
        # Ascend has an overload for Python lists, which does not read group_type.
        group_list, group_type = (group_list, 0) if group_list else (None, -1)
    check_choice("group_type", group_type, (-1, 0, 2))
    inputs, count = len(listed("x", x)), len(listed("weight", weight))
    biases, x_scales = (
        listed("bias", bias, count),
        listed("per_token_scale", per_token_scale, inputs),
    )
    scales = listed("scale", scale, count)
    antiquant = listed("antiquant_scale", antiquant_scale, count)
    offsets = listed("antiquant_offset", antiquant_offset, count)
    coded = x[0].dtype not in FLOATS
    scale_name = "antiquant_scale" if antiquant_scale or not (coded or scale) else "scale"

    with renaming(
        x_scale="per_token_scale",
        x_scale_dtype="per_token_scale_dtype",
        weight_scale=scale_name,
        weight_scale_dtype="scale_dtype",
        weight_offset="antiquant_offset",
        assist="bias",
        out_dtype="output_dtype",
    ):
        rows = [
            operand("x", x[i], x_dtype, x_scales[i], per_token_scale_dtype) for i in range(inputs)
        ]
        tables, table_dtype = (antiquant, None) if antiquant_scale else (scales, scale_dtype)
        matrices = [
            (
                operand("weight", weight[i], weight_dtype, tables[i], table_dtype, offsets[i]),
                biases[i],
            )
            for i in range(count)
        ]
        if scale and (antiquant_scale or not coded):
            raise ValueError("scale: not supported with a float x, or beside antiquant_scale")
        if coded and antiquant_scale and matrices[0][0].element not in FP4:
            raise ValueError("antiquant_scale: not supported with a quantized x, except for fp4")
        if antiquant_offset and (coded or not antiquant_scale):
            raise ValueError("antiquant_offset: expected only with antiquant_scale and a float x")
        if scale and matrices[0][0].element == INT4 and any(s.element_size() == 2 for s in scale):
            # Ascend takes packed words here, and a cast of those would pass for scales.
            raise ValueError("scale: 16 bits are not supported with int4; expected int64 or fp32")
        default = rows[0].element
        if output_dtype is None and default not in OUTPUTS:
            raise ValueError("output_dtype: a result in the codes of x is not supported; name one")
        dtype = dtype_named("out_dtype", default if output_dtype is None else output_dtype, OUTPUTS)
        assert isinstance(dtype, torch.dtype)

        joined, list_type, act = (split_item or 0) >= 2, group_list_type or 0, act_type or 0
        if group_type == 2:
            if inputs > 1 or coded or bias or antiquant_scale or per_token_scale or act:
                raise ValueError(
                    "group_type: 2 is not supported, except for one float x, without scales, a "
                    "bias or an activation"
                )
            return _along_k(x[0], weight, group_list, list_type, dtype, joined)
        if group_type == -1 and group_list is not None:
            raise ValueError("group_list: expected None with a group_type of -1")
        if inputs == 1 and (group_list is not None or (group_type == 0 and weight[0].ndim > 2)):
            return by_groups(rows[0], matrices, group_list, list_type, dtype, act, joined)

        if inputs != count:
            raise ValueError(
                f"x: expected a tensor for each of {count} weights, or one with a group_list, "
                f"got {inputs}"
            )
        if group_list is not None:
            ends = _ends(group_list, list_type, count, x[0])
            sizes = [check_rank("x", t, "M", "K")[0] for t in x]
            if can_read(ends) and ends.tolist() != list(accumulate(sizes)):
                raise ValueError(f"group_list: expected groups of {sizes} rows, like those of x")
        results = [_apart(r, w, dtype, act) for r, w in zip(rows, matrices, strict=True)]
        return [_joined(results)] if joined else results


def _ends(group_list: GroupList, list_type: int, groups: int, like: Tensor) -> Tensor:
    if list_type == 2:
        return ends_of_pairs("group_list", group_list, groups, like)
    ends = ends_of("group_list", group_list, list_type, like)
    check("group_list", ends, (groups,), (ends.dtype,), like.device)
    return ends


def _along_k(
    x: Tensor,
    weights: Sequence[Tensor],
    group_list: GroupList,
    list_type: int,
    dtype: torch.dtype,
    joined: bool,
) -> list[Tensor]:
    check_dtype("out_dtype", dtype, FLOATS)
    ends = ends_of("group_list", group_list, list_type, x)
    if len(weights) != (1 if joined else len(ends)):
        raise ValueError(
            "weight: with a group_type of 2, expected one tensor for a split_item of 2 or 3, and "
            f"one for each group otherwise, got {len(weights)}"
        )
    if joined:
        return [sum_by_group(x, weights[0], ends, dtype)]
    runs = group_slices(ends, check_rank("x", x, "M", "K")[1])
    return [sum_by_group(x[:, r], w, None, dtype)[0] for r, w in zip(runs, weights, strict=True)]


def by_groups(
    x: Operand,
    matrices: Sequence[Matrices],
    group_list: GroupList,
    list_type: int,
    dtype: torch.dtype,
    act_type: int = 0,
    joined: bool = True,
) -> list[Tensor]:
    """One `x`, whose rows are sorted by group, times a stack or a list of matrices."""
    stacked = len(matrices) == 1 and matrices[0][0].data.ndim > 2
    m = check_rank("x", x.data, "M", "K")[0]
    groups = matrices[0][0].data.shape[0] if stacked else len(matrices)
    ends = _ends(group_list, list_type, groups, x.data)
    if (table := x.scale) is not None and table.shape[:1] != (m,) and not is_mx(x):
        if is_any(table.shape, (groups,), (groups, 1)):
            x = x._replace(scale=per_row(table, ends, m))
        elif table.shape == (1,):
            x = x._replace(scale=table.expand(m))

    if joined and (stacked or not can_read(ends)):
        return [_multiply(x, matrices[0] if stacked else _stack(matrices), ends, dtype, act_type)]
    if isinstance(group_list, Tensor) or list_type == 2:
        runs = group_slices(ends, m)
    else:  # which a compiler can follow
        assert group_list is not None
        runs = group_slices(list(accumulate(group_list)) if list_type else group_list, m)
    if stacked:
        y = _multiply(x, matrices[0], ends, dtype, act_type)
        return [y[run] for run in runs]

    if x.scale is not None and x.scale.shape[:1] != (m,):
        raise ValueError(f"x_scale: expected {m} rows, got shape {list(x.scale.shape)}")
    results: list[Tensor] = []
    first = matrices[0][0].data
    for run, matrix in zip(runs, matrices, strict=True):
        if joined and results and run.start == run.stop and matrix[0].data.shape == first.shape:
            continue  # most experts are idle while decoding
        part = x._replace(data=x.data[run], scale=None if x.scale is None else x.scale[run])
        results.append(_apart(part, matrix, dtype, act_type))
    if not joined:
        return results
    return [_joined([*results, results[0].new_zeros(m - runs[-1].stop, results[0].shape[1])])]


def _multiply(x: Operand, stack: Matrices, ends: Tensor, dtype: torch.dtype, act: int) -> Tensor:
    weight, bias = stack
    if is_a8w4(x, weight):
        return multiply(x, weight, ends, None, dtype, act_type=act, assist=bias)
    if bias is not None and x.element in BYTE_FLOATS and not is_mx(x):
        raise ValueError("bias: not supported with 8-bit float codes, unless their scales are MX")
    return multiply(x, weight, ends, bias, dtype, act_type=act)


def _apart(x: Operand, matrix: Matrices, dtype: torch.dtype, act_type: int) -> Tensor:
    """``[..., K]`` times one ``[K, N]``."""
    check_rank("weight", matrix[0].data, "K", "N")
    if x.data.ndim < 2:
        check_rank("x", x.data, "M", "K")
    flat = x._replace(data=x.data.flatten(0, -2))
    ends = torch.full((1,), flat.data.shape[0], device=x.data.device)
    y = _multiply(flat, _stack([matrix]), ends, dtype, act_type)
    return y.view(*x.data.shape[:-1], y.shape[1])


def _stack(matrices: Sequence[Matrices]) -> Matrices:
    """A list as one stack, which is a copy if there are several."""

    def stack(name: str, tensors: list[Tensor | None]) -> Tensor | None:
        given = [t for t in tensors if t is not None]
        for tensor in given[1:]:
            check(name, tensor, given[0].shape, (given[0].dtype,), given[0].device)
        return None if not given else given[0][None] if len(given) == 1 else torch.stack(given)

    data = stack("weight", [w.data for w, _ in matrices])
    assert data is not None
    scale = stack("weight_scale", [w.scale for w, _ in matrices])
    offset = stack("weight_offset", [w.offset for w, _ in matrices])
    weight = Operand(data, matrices[0][0].element, scale, offset)
    return weight, stack("bias", [bias for _, bias in matrices])


def _joined(results: Sequence[Tensor]) -> Tensor:
    for y in results:
        check_rank("x", y, "M", "K")
    if any(a.shape[1] != b.shape[1] for a, b in pairwise(results)):
        raise ValueError("weight: expected the same N throughout, for a split_item of 2 or 3")
    return torch.cat(list(results))
