"""What a checkpoint holds, from its config and the files' headers."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._readers.base import Stored
from qmoe.formats import Scheme

_FUSED = re.compile(r"(.*experts\.(gate_up|up|down)_proj)([._]|$)")
_LEARNED = (".router.scale", ".router.per_expert_scale")  # Gemma's weights, not a matrix's scales
_SKIPPED = "not loaded"
# The first match wins.
_PARTS = {
    "norms": r"norm",
    "routers": r"\.(router|gate|shared_expert_gate)\.|e_score_correction_bias|expert_bias",
    "shared experts": r"shared_expert",
    "experts": r"experts\.|block_sparse_moe\.",
    "latent projections": r"_latent_proj\.",
    "recurrent layers": r"\d\.(linear_attn|conv|mamba)\.|mixer\.(in_proj|out_proj|conv1d|A_log)",
    "attention": r"attn\.|mixer\.[qkvo]_proj",
    "dense layers": r"mlp\.|feed_forward\.|mixer\.(up|down)_proj",
    "embedding": r"embed",
    "head": r"lm_head|^head\.",
    "other": r"",
}


@dataclass
class Part:
    """One kind of layer, summed over the model: its formats, its weights and their bytes."""

    formats: set[Scheme | str] = field(default_factory=set)
    weights: int = 0
    nbytes: int = 0


def summarize(files: Checkpoint) -> dict[str, Part]:
    """The parts of the model, largest first. Scales count as bytes but not as weights."""
    modules: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for name in sorted(files.unused):
        fused = _FUSED.match(name)
        owner = name if name.endswith(_LEARNED) else name.rpartition(".")[0]
        modules[fused[1] if fused else owner, bool(fused)].append(name)

    parts: dict[str, Part] = defaultdict(Part)
    for (module, is_fused), names in modules.items():
        kind = next(kind for kind, pattern in _PARTS.items() if re.search(pattern, names[0]))
        part = parts[_SKIPPED if names[0] in files.spare else kind]
        part.nbytes += sum(map(files.nbytes, names))
        stored = Stored(files, module, is_fused, "Embedding" if kind == "embedding" else "Linear")
        if files.reader and (scheme := files.reader.scheme(stored)):
            part.formats.add(scheme)
            part.weights += files.reader.count(stored, scheme)
            names = [name for name in names if name == stored.name("bias")]
        for name in (name for name in names if files.nbytes(name) and not files.is_unneeded(name)):
            part.formats.add(str(files.dtype(name)).removeprefix("torch."))
            part.weights += math.prod(files.shape(name))
    return dict(sorted(parts.items(), key=lambda item: -item[1].nbytes))
