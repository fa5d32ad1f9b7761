"""`qmoe quantize` and `qmoe inspect`."""

from argparse import Namespace
from pathlib import Path

import qmoe
from qmoe._runtime.tables import format_table
from qmoe.checkpoint import Checkpoint, Part, check_target, find_checkpoint, summarize
from qmoe.cli._console import load, progress_bar, suggest_activations
from qmoe.quantization import format_bytes


def quantize(args: Namespace) -> None:
    """Quantize a float checkpoint and save it."""
    target = check_target(args.folder)  # before the long part
    if Path(args.model).expanduser().resolve() == target:
        raise ValueError(f"{args.folder}: is the model itself, which would be lost; choose another")
    model = load(args)
    with progress_bar("Saving") as progress:
        qmoe.save(model, target, progress=progress)
    _describe(args.folder, target)


def inspect(args: Namespace) -> None:
    """Show a checkpoint's formats and sizes, without loading it."""
    parts = _describe(args.model, find_checkpoint(args.model))
    suggest_activations(scheme for part in parts.values() for scheme in part.formats)


def _describe(name: str, folder: Path) -> dict[str, Part]:
    with Checkpoint(folder) as files:
        config, layout, parts = files.config, files.method or "not quantized", summarize(files)
    parts["total"] = Part(
        weights=sum(p.weights for p in parts.values()), nbytes=sum(p.nbytes for p in parts.values())
    )
    rows = [("part", "format", "weights", "bits/weight", "size")]
    for kind, part in parts.items():
        shared = kind == "embedding" and config.get("tie_word_embeddings") and "head" not in parts
        rows.append(
            (
                "embedding and head" if shared else kind,
                ", ".join(sorted(map(str, part.formats))),
                f"{part.weights:,}",
                f"{8 * part.nbytes / max(part.weights, 1):.2f}",
                format_bytes(part.nbytes),
            )
        )
    print(
        f"{name}: {config.get('model_type')}, {config.get('num_hidden_layers')} layers, {layout}\n"
    )
    print(format_table(rows, "<<>>>"))
    return parts
