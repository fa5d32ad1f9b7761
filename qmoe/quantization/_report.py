"""What `quantize` did."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor, nn

from qmoe._runtime.checks import first_few
from qmoe._runtime.sizes import format_bytes
from qmoe.formats import Scheme
from qmoe.quantization._size.budget import SizePlan


@dataclass(frozen=True, kw_only=True, eq=False)
class CalibrationReport:
    """What calibration did.

    Attributes:
        tokens: of the text, if a `Decoder` read one.
        calibrated: by name, the tokens that each linear layer and each expert was fitted to.
        starved: those that got too few, and were rounded as they would be without data.
        smooth_scales: by the name of a layer of experts, the ``[E, I]`` that multiply the input of
            `down_proj`, as `SwiGLUQuant`'s do. They are folded into the layer's weights.
    """

    tokens: int | None = None
    calibrated: dict[str, int] = field(default_factory=dict, repr=False)
    starved: dict[str, int] = field(default_factory=dict)
    smooth_scales: dict[str, Tensor] = field(default_factory=dict, repr=False)

    def _shortfall(self) -> str:
        counts = [f"{name} ({count})" for name, count in self.starved.items()]
        return (
            f"{len(counts):,} of {len(counts) + len(self.calibrated):,} layers and experts got too "
            f"few tokens to be calibrated: {first_few(counts)}"
        )

    def _check_some_calibrated(self) -> None:
        if not self.calibrated:
            nothing = "found no float linear layer or experts to calibrate"
            raise ValueError(f"calibration: {self._shortfall() if self.starved else nothing}")

    def __str__(self) -> str:
        text = "" if self.tokens is None else f" on {self.tokens:,} tokens"
        done = f"Calibrated {len(self.calibrated):,} layers and experts{text}"
        return f"{done}\n{self._shortfall()}" if self.starved else done


@dataclass(frozen=True, kw_only=True)
class QuantizeReport:
    """What `quantize` or `convert` did. Printing it gives a summary.

    Attributes:
        converted: the scheme of each module that was replaced, by name.
        skipped: why each other module with a float matrix was left, by name.
        bytes_before, bytes_after: of all parameters, counting tied ones once.
        calibration: None if there was none.
        size_plan: what `convert` chose, if it was given a `size`.
    """

    converted: dict[str, Scheme]
    skipped: dict[str, str]
    bytes_before: int
    bytes_after: int
    calibration: CalibrationReport | None = None
    size_plan: SizePlan | None = None

    def __str__(self) -> str:
        schemes = Counter(map(str, self.converted.values()))
        counts = ", ".join(f"{n} to {scheme}" for scheme, n in schemes.items())
        lines = [
            f"Quantized {counts or 'nothing'}: "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        ]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [
                name or "(the model itself)" for name, why in self.skipped.items() if why == reason
            ]
            lines.append(f"Left in float ({reason}): {first_few(names)}")
        return "\n".join(
            [*lines, *(str(part) for part in (self.size_plan, self.calibration) if part)]
        )


def parameter_bytes(module: nn.Module) -> int:
    return sum(p.nbytes for p in module.parameters())
