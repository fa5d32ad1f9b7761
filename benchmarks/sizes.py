"""KL divergence against bytes, for folders that were made from one model, and a chart of it.

python benchmarks/sizes.py wikitext2-valid.txt novel.txt --saved granite-818MB granite-472MB \\
    --peer IQ4_K 818 0.0174 --peer IQ2_KS 472 0.579 --chart sizes.svg
"""

import argparse
from pathlib import Path

import torch
from chart import draw_losses
from quality import MODEL, Reference, read_windows

import qmoe

WINDOWS, LENGTH = 4, 512


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("texts", type=Path, nargs="+", help="the chart is of the first")
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument("--saved", type=Path, nargs="+", required=True, help="folders made from it")
    parser.add_argument(
        "--peer", nargs=3, action="append", default=[], metavar=("NAME", "MB", "KL")
    )
    parser.add_argument("--peer-name", default="ik_llama.cpp")
    parser.add_argument("--chart", type=Path, metavar="FILE")
    args = parser.parse_args()
    texts = read_windows(parser, args.model, args.texts, WINDOWS, LENGTH)
    reference = Reference(args.model, torch.cat(texts))

    heads, own = ["Folder", "Weight files", *(f"KL, {path.stem}" for path in args.texts)], []
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for folder in args.saved:
        model = qmoe.load(folder)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6
        found = [qmoe.evaluate(model, ids, reference, window=LENGTH) for ids in texts]
        cells = (f"{one.mean_kl:.4f} ± {one.mean_kl_error:.4f}" for one in found)
        print(f"| {folder.name} | {size:,.0f} MB | {' | '.join(cells)} |", flush=True)
        own.append(("", size, found[0].mean_kl))
    if args.chart:
        peers = [(name, float(size), float(kl)) for name, size, kl in args.peer]
        draw_losses({"qmoe": own, args.peer_name: peers}, Path(args.model).name, args.chart)


if __name__ == "__main__":
    main()
