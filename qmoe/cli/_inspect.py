"""`qmoe inspect`."""

import json
from argparse import Namespace
from pathlib import Path

from qmoe._runtime.aliases import Json
from qmoe._runtime.sizes import format_bytes
from qmoe._runtime.tables import format_table
from qmoe.checkpoint import Checkpoint, Part, find_checkpoint, summarize
from qmoe.cli._loading import suggest_activations


def inspect(args: Namespace) -> None:
    """Show a checkpoint's formats and sizes, without loading it."""
    report, parts = _describe(args.model, find_checkpoint(args.model, args.revision))
    print(json.dumps(report) if args.json else _as_table(report))
    formats = (scheme for part in parts for scheme in part.formats)
    suggest_activations(formats, ", given to generate, chat, eval or bench,")


def table_of(name: str, folder: Path) -> str:
    return _as_table(_describe(name, folder)[0])


def _describe(name: str, folder: Path) -> tuple[Json, list[Part]]:
    """What ``--json`` prints, and the parts that it is made from."""
    with Checkpoint(folder, whole=True) as files:
        config, layout, parts = files.config, files.method, summarize(files)
    text = files.family.text_config(config) if files.family else config.get("text_config") or config
    total = Part(
        weights=sum(p.weights for p in parts.values()), nbytes=sum(p.nbytes for p in parts.values())
    )
    report = {
        "model": name,
        "model_type": config.get("model_type"),
        "layers": text.get("num_hidden_layers"),
        "layout": layout or None,
        "tied_head": bool(text.get("tie_word_embeddings")) and "head" not in parts,
        "parts": {
            kind: {"formats": sorted(map(str, part.formats)), **_sizes(part)}
            for kind, part in parts.items()
        },
        "total": _sizes(total),
    }
    return report, list(parts.values())


def _sizes(part: Part) -> Json:
    bits = 8 * part.nbytes / max(part.weights, 1)
    return {"weights": part.weights, "bits_per_weight": bits, "bytes": part.nbytes}


def _as_table(report: Json) -> str:
    rows = [("part", "format", "weights", "bits/weight", "size")]
    for kind, part in (report["parts"] | {"total": report["total"]}).items():
        rows.append(
            (
                "embedding and head" if kind == "embedding" and report["tied_head"] else kind,
                ", ".join(part.get("formats", ())),
                f"{part['weights']:,}",
                f"{part['bits_per_weight']:.2f}",
                format_bytes(part["bytes"]),
            )
        )
    title = "{model}: {model_type}, {layers} layers, ".format(**report)
    return f"{title}{report['layout'] or 'not quantized'}\n\n{format_table(rows, '<<>>>')}"
