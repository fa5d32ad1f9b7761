"""The elementwise kernel, which stands in for small ops of torch in a replayed step."""

from torch import Tensor

from qmoe._runtime.checks import FLOATS
from qmoe.kernels.cpu._call import Call

_OPERATIONS = ("copy", "add", "sub", "mul", "div", "rsqrt")
_DIMENSIONS = 4


def elementwise(out: Tensor, operation: str, x: Tensor, y: Tensor | float = 0.0) -> bool:
    """``out = operation(x, y)``, broadcast and computed in fp32. `out` must overlap neither.

    Returns:
        False, having done nothing, if the kernel cannot take these dtypes or strides.
    """
    tensors = [t.expand(out.shape) for t in (out, x, y) if isinstance(t, Tensor)]
    if not out.numel() or any(t.dtype not in FLOATS or t.is_neg() for t in tensors):
        return False
    sizes, steps = zip(*_dimensions(tensors), strict=True)
    if len(sizes) > _DIMENSIONS or steps[-1][0] != 1 or max(steps[-1]) > 1:
        return False
    call = Call()
    for i, tensor in enumerate(tensors):
        call.stepped(tensor, [step[i] for step in steps])
    if len(tensors) == 2:
        call.fields += [0] * (2 + _DIMENSIONS)
    constant = 0.0 if isinstance(y, Tensor) else y
    call.run("qmoe_elementwise", *sizes, _OPERATIONS.index(operation), reals=[constant])
    return True


def _dimensions(tensors: list[Tensor]) -> list[tuple[int, list[int]]]:
    """Sizes with each tensor's stride, joined where all tensors allow it, and at least four."""
    found: list[tuple[int, list[int]]] = []
    for i, size in enumerate(tensors[0].shape):
        steps = [tensor.stride(i) for tensor in tensors]
        if size > 1:
            joins = found and found[-1][1] == [step * size for step in steps]
            found.append((found.pop()[0] * size if joins else size, steps))
    return [(1, [1] * len(tensors))] * (_DIMENSIONS - len(found)) + found
