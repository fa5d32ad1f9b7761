"""Looking up rows of a table."""

from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check_dtype, check_rank
from qmoe._runtime.memory import new_result
from qmoe.formats import QuantWeight, Weight, codes_of, in_features
from qmoe.functional._op import define_op
from qmoe.functional._weights import (
    check_weight,
)
from qmoe.kernels import ops


def embedding(input_ids: Tensor, weight: Weight, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """Rows of a ``[V, H]`` table: ids ``[...]`` -> ``[..., H]``. Only those are dequantized."""
    return _op(_Arguments(input_ids, weight, dtype))


class _Arguments(NamedTuple):
    input_ids: Tensor
    weight: Weight
    dtype: torch.dtype


def _outputs(a: _Arguments) -> Tensor:
    check_dtype("input_ids", a.input_ids.dtype, INDICES)
    check_dtype("dtype", a.dtype, FLOATS)
    count = check_rank("weight", codes_of(a.weight), "V", "H")[0]
    check_weight("weight", a.weight, (count,), a.input_ids.device)
    return new_result(a.input_ids, (*a.input_ids.shape, in_features(a.weight)), a.dtype)


def _definition(a: _Arguments) -> Tensor:
    ids, table, count = a.input_ids, a.weight, a.weight.shape[0]
    if len(outside := ids[(ids < 0) | (ids >= count)]):
        raise ValueError(f"input_ids: expected ids from 0 to {count - 1}, got {int(outside[0])}")
    return table.select(ids).dequantize() if isinstance(table, QuantWeight) else table[ids]


_op = define_op(
    "embedding",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=lambda out, a: ops.embedding(out, a.input_ids, a.weight),
)
