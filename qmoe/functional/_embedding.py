"""Looking up rows of a table."""

from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check_dtype, check_rank
from qmoe._runtime.memory import new_result
from qmoe.formats import QuantWeight
from qmoe.functional._op import define_op
from qmoe.functional._weights import (
    Weight,
    check_weight,
    flatten,
    in_features,
    unflatten,
    weight_schema,
)
from qmoe.kernels import ops


def embedding(input_ids: Tensor, weight: Weight, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """Rows of a ``[V, H]`` table: ids ``[...]`` -> ``[..., H]``. Only those are dequantized."""
    return _op(input_ids, in_features(weight), dtype, *flatten(weight))


def _outputs(ids: Tensor, width: int, dtype: torch.dtype, *weight: Any) -> Tensor:
    check_dtype("input_ids", ids.dtype, INDICES)
    check_dtype("dtype", dtype, FLOATS)
    check_weight(
        "weight", weight, (check_rank("weight", weight[0], "V", "H")[0],), width, ids.device
    )
    return new_result(ids, (*ids.shape, width), dtype)


def _definition(ids: Tensor, width: int, dtype: torch.dtype, *weight: Any) -> Tensor:
    table, count = unflatten(weight, width), len(weight[0])
    if len(outside := ids[(ids < 0) | (ids >= count)]):
        raise ValueError(f"input_ids: expected ids from 0 to {count - 1}, got {int(outside[0])}")
    return table.select(ids).dequantize() if isinstance(table, QuantWeight) else table[ids]


def _kernel(out: Tensor, ids: Tensor, width: int, dtype: torch.dtype, *weight: Any) -> None:
    ops.embedding(out, ids, weight)


_op = define_op(
    "embedding",
    f"Tensor input_ids, SymInt width, ScalarType dtype, {weight_schema('weight')}",
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
)
