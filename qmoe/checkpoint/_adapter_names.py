"""One layer's names: in a checkpoint, in transformers, and in the decoder."""

import re
from typing import Any

from torch import nn

from qmoe.checkpoint._source import CONFIG, parse_json
from qmoe.layers import Experts, pretrained_models
from qmoe.models import FAMILIES, Decoder


class LayerNames:
    """Translates the names of the modules in `root`. A user's own module has only its own.

    Attributes:
        family: None unless `root` is a decoder or a transformers model, of a family that is known.
    """

    def __init__(self, root: Any) -> None:
        self._decoder = root if isinstance(root, Decoder) else None
        described = self._decoder is not None or root in pretrained_models(root)
        self.family = FAMILIES.get(root.config.model_type) if described else None
        self._modules: dict[str, nn.Module] = dict(root.named_modules(remove_duplicate=False))
        self._own = {self._in_text_model(name): name for name in self._modules}

    def own(self, name: str) -> str:
        """What `root` calls the layer that has this name anywhere; `name` if it has none."""
        if name in self._modules or not self.family:
            return name
        spellings = name, self.family.disk_names(name)[0]  # earlier files have the decoder's names
        return next(filter(None, (self._own.get(self._plain(s)) for s in spellings)), name)

    def in_checkpoint(self, name: str) -> str:
        """As `qmoe.save` spells it, whichever loader made `root`."""
        spelled = self._respelled(self._in_text_model(name), 0)
        return spelled if self.own(spelled) == name else name

    def in_transformers(self, name: str) -> str:
        """In the class that the checkpoint names, which may be a multimodal one."""
        if self._decoder is None or not self.family:
            return name
        config = parse_json(self._decoder._side_files.get(CONFIG, b"{}"), CONFIG)
        name = self._in_text_model(name)
        if self.family.wrapper_of(config) and name.startswith("model."):
            return f"model.language_model.{name.removeprefix('model.')}"
        return name

    def current(self, name: str) -> str:
        """A name from transformers 4 as it is now, if it was a module and became a parameter."""
        return self._respelled(f"{name}.weight", -1).removesuffix(".weight")

    def interleaves(self, experts: Experts, matrix: str) -> bool:
        """Whether transformers has the rows of gate and up alternating in this stack."""
        alternate = experts.was_interleaved or bool(self.family and self.family.interleaved)
        return alternate and matrix == "gate_up_proj"

    def _in_text_model(self, name: str) -> str:
        if self._decoder is not None and self.family:
            name = self.family.disk_names(name)[0]
        return self._plain(name)

    def _plain(self, name: str) -> str:
        """Any spelling but the decoder's, as transformers' text model has it."""
        if not self.family:
            return name
        if self.family.wrapper:
            name = self.family.wrapper.aliases(name)[-1]
        roots = self.family.roots
        root = max(filter(name.startswith, roots), key=len, default="")
        if root or name.startswith("layers."):
            name = roots[0] + name.removeprefix(root)
        return self._respelled(name, -1)

    def _respelled(self, name: str, which: int) -> str:
        """Of a family's spellings, the first is its checkpoints' and the last transformers'."""
        for spellings in self.family.renames.values() if self.family else ():
            either = "|".join(map(re.escape, spellings))
            name, count = re.subn(rf"(?<=\.)({either})(?=\.|$)", spellings[which], name, count=1)
            if count and len(spellings) > 1:
                break
        return name
