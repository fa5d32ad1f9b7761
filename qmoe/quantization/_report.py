"""What `quantize` did."""

from collections import Counter
from dataclasses import dataclass

from torch import nn

from qmoe.formats._scheme import Scheme


@dataclass(frozen=True, kw_only=True)
class QuantizeReport:
    """Attributes:
    converted: the scheme of each module that was replaced, by name.
    skipped: why each other module with a float matrix was left, by name.
    bytes_before, bytes_after: of all parameters, counting tied ones once.
    """

    converted: dict[str, Scheme]
    skipped: dict[str, str]
    bytes_before: int
    bytes_after: int

    def __str__(self) -> str:
        schemes = Counter(map(str, self.converted.values()))
        lines = [
            f"Quantized {', '.join(f'{n} to {scheme}' for scheme, n in schemes.items())}: "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        ]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [
                name or "(the model itself)" for name, why in self.skipped.items() if why == reason
            ]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"Left in float ({reason}): {', '.join(names[:3])}{more}")
        return "\n".join(lines)


def parameter_bytes(module: nn.Module) -> int:
    return sum(p.nbytes for p in module.parameters())


def format_bytes(count: int) -> str:
    """Decimal units, as file listings and model cards use."""
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
