"""What `merge_lora` kept."""

from dataclasses import dataclass, field

from qmoe._runtime.checks import first_few

ENOUGH = 0.8  # `merge_lora` warns if it has kept less


@dataclass(frozen=True, kw_only=True)
class MergeReport:
    """What `merge_lora` kept. Printing it gives a summary.

    Attributes:
        layers: by name, the share of each layer's update that is in its weights: the change that
            was made, projected on the update.
        weights_kept: the same over all layers.
        weights_error: the norm of the change minus the update, as a multiple of the update's.
        tokens: how many the rounding was fitted to.
        held_out_tokens: how many others the outputs were compared on. If there were none, the
            remaining fields are None.
        metric: "KL divergence" for logits, or "squared error".
        base_distance, merged_distance: from the adapted model's outputs, to those without the
            adapters and to those of the merged model.
    """

    layers: dict[str, float] = field(repr=False)
    weights_kept: float
    weights_error: float
    tokens: int = 0
    held_out_tokens: int = 0
    metric: str | None = None
    base_distance: float | None = None
    merged_distance: float | None = None

    @property
    def kept(self) -> float | None:
        """The share of the adapters' effect on the outputs, ``1 - merged / base``, if measured."""
        if self.base_distance is None or self.merged_distance is None:
            return None
        if not (self.weights_error and self.merged_distance):  # any distance is the arithmetic's
            return 1.0
        return 1 - self.merged_distance / self.base_distance if self.base_distance else 0.0

    def _shortfall(self) -> str | None:
        if self.kept is not None:
            lost = f"only {self.kept:.0%} of the adapters' effect on the outputs was kept"
            return lost if self.kept < ENOUGH else None
        poor = [f"{name} ({kept:.0%})" for name, kept in self.layers.items() if kept < ENOUGH]
        return f"only part of the update was kept in {first_few(poor)}" if poor else None

    def __str__(self) -> str:
        fitted = f"fitted to {self.tokens:,} tokens" if self.tokens else "without data"
        outputs = "not measured, for lack of held-out data"
        if self.kept is not None:
            outputs = (
                f"{self.kept:.1%} of the adapters' effect is kept, on {self.held_out_tokens:,} "
                f"held-out tokens ({self.metric} from the adapted model: "
                f"{self.merged_distance:.3g}, against {self.base_distance:.3g} without adapters)"
            )
        return (
            f"Merged the adapters of {len(self.layers):,} layers, {fitted}\n"
            f"Weights: {self.weights_kept:.1%} of the update is kept, with rounding errors "
            f"{self.weights_error:.2g} times its size\n"
            f"Outputs: {outputs}"
        )
