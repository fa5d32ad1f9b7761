"""An adapter on a router, as PEFT's "all-linear" trains one."""

from typing import Any

import torch
from torch import Tensor, nn

from qmoe.layers._lora import LoRA
from qmoe.layers._members import parameter
from qmoe.layers._moe import TopKRouter


class LoRARouter(LoRA):
    """A router of any class, which is called with the adapted `weight` in place of its own.

    A router goes on to choose experts, so nothing can be added to its output. Its weight is small.
    """

    lora_A: nn.Parameter = parameter()
    lora_B: nn.Parameter = parameter()

    def __init__(self, base: Any, rank: int = 8, alpha: float | None = None) -> None:
        super().__init__(base, rank, alpha)
        self._add_factors("lora", *base.weight.shape)
        self.reset_parameters()

    @property
    def weight(self) -> Tensor:
        """``W + alpha / rank * B @ A``, in fp32 if the router takes that."""
        own: Any = self.base.weight
        adapted = own.float().add(
            self.lora_B.float() @ self.lora_A.float(), alpha=self.alpha / self.rank
        )
        return adapted if isinstance(self.base, TopKRouter) else adapted.to(own.dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As the base's."""
        return torch.func.functional_call(self.base, {"weight": self.weight}, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """The block around a router may read its sizes or its correction bias."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith(("_", "lora_")) or name in ("base", "weight"):
                raise
            return getattr(self.base, name)
