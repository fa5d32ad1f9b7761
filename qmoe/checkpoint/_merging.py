"""Merging saved adapters into a decoder while it is read, before its weights are quantized."""

from collections.abc import Callable, Collection

from qmoe._runtime.aliases import PathLike
from qmoe.checkpoint._adapters import read_adapters
from qmoe.checkpoint._saved_adapters import apply, bases_of, refuse_unknown
from qmoe.models import Decoder, part_of
from qmoe.quantization import convertible, matrices, merge_lora


def merging(
    fill: Callable[[str], None], model: Decoder, planned: Collection[str], path: PathLike
) -> Callable[[str], None]:
    """As `fill`, which reads one part of `model`, but with the adapters in `path` merged.

    Args:
        planned: the layers that will be quantized. Their sums stay in fp32 until then.
    """
    saved = read_adapters(model, path)

    def fill_and_merge(prefix: str) -> None:
        fill(prefix)
        if not (own := {name: one for name, one in saved.items() if part_of(name) == prefix}):
            return
        bases = bases_of(model)
        refuse_unknown(own.keys() - bases.keys())  # a head that has turned out to be tied
        for layer in (bases[name] for name in own if name in planned and convertible(bases[name])):
            for weight in (getattr(layer, matrix) for matrix in matrices(layer)):
                weight.data = weight.data.float()
        apply(model, own, path)
        merge_lora(model)

    return fill_and_merge
