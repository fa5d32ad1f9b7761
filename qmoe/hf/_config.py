"""What `from_pretrained` takes as its `quantization_config`."""

from collections.abc import Iterable
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from qmoe.formats import Scheme
from qmoe.quantization import Overrides, parse_overrides

METHOD = "qmoe"
ALREADY_QUANTIZED = (
    "this checkpoint is already quantized, in a form that transformers cannot read; "
    "open it with qmoe.load"
)


class QmoeConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Makes `from_pretrained` quantize a float checkpoint while it loads.

    The arguments and the result are those of `qmoe.quantize`, without calibration. The report is
    ``model.hf_quantizer.report``.
    """

    def __init__(
        self,
        scheme: str | Scheme,
        *,
        skip: str | Iterable[str] = (),
        overrides: Overrides | None = None,
    ) -> None:
        self.quant_method = METHOD
        self.scheme = Scheme.parse(scheme).name
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        # Pairs, since transformers sorts a dict's keys when it writes JSON, and the order counts.
        self.overrides = [[p, s and s.name] for p, s in parse_overrides(overrides).items()]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if options.keys() - {"skip", "overrides"} != {"scheme"}:  # then qmoe.save wrote it
            raise ValueError(
                f"quantization_config: expected scheme and skip, got {sorted(options)}. "
                f"If that is from config.json, {ALREADY_QUANTIZED}"
            )
        options["overrides"] = dict(options.get("overrides") or ())
        return super().from_dict(options, *args, **kwargs)
