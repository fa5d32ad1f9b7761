"""What a checkpoint holds, from its config and the files' headers."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from qmoe.checkpoint._compressed import PACKED, PackedSchemes
from qmoe.checkpoint._tensors import TensorFiles, weight_files
from qmoe.models._family import Json

# The first match wins.
_PARTS = {
    "norms": r"norm",
    "routers": r"\.(router|gate)\.",
    "experts": r"experts\.|block_sparse_moe\.",
    "attention": r"attn\.",
    "embedding": r"embed",
    "head": r"lm_head",
    "other": r"",
}


@dataclass
class Part:
    formats: set[str] = field(default_factory=set)
    weights: int = 0
    nbytes: int = 0


def summarize(folder: Path, config: Json) -> dict[str, Part]:
    """The parts of the model, largest first. Scales count as bytes but not as weights."""
    parts: dict[str, Part] = defaultdict(Part)
    with TensorFiles(weight_files(folder)) as files:
        schemes = PackedSchemes(config, files)
        for name in sorted(files.unused):
            kind = next(kind for kind, pattern in _PARTS.items() if re.search(pattern, name))
            part, module = parts[kind], name.rpartition(".")[0]
            part.nbytes += files.nbytes(name)
            if name.endswith(PACKED):
                part.formats.add(
                    schemes.of(module, "Embedding" if kind == "embedding" else "Linear").name
                )
                part.weights += math.prod(files.read(f"{module}.weight_shape").tolist())
            elif module + PACKED not in files or name.endswith(".bias"):
                part.formats.add(str(files.dtype(name)).removeprefix("torch."))
                part.weights += math.prod(files.shape(name))
    return dict(sorted(parts.items(), key=lambda item: -item[1].nbytes))
