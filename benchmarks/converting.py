"""Peak memory of `qmoe.convert`, above that of the imports (Linux only).

python benchmarks/converting.py                    # Granite
python benchmarks/converting.py --calibrate FILE
python benchmarks/converting.py --layers 12 120    # random weights, in small layers

Resident memory includes the pages of mapped files, which the system can take back. Private memory
does not. It is sampled, since Linux keeps no peak of it.
"""

import argparse
import dataclasses
import tempfile
import threading
import time
from pathlib import Path

from configs import GRANITE
from mapped import counter, private_bytes
from memory import MODEL, in_new_process

import qmoe
from qmoe.models import Decoder

SMALL = dataclasses.replace(GRANITE, hidden_size=256, intermediate_size=256, num_experts=8, top_k=2)


def write(folder: Path, layers: int) -> None:
    """One layer is in memory, and the files repeat it."""
    model = Decoder(dataclasses.replace(SMALL, num_layers=1)).bfloat16()
    model.layers.extend([model.layers[0]] * (layers - 1))
    model.config = dataclasses.replace(SMALL, num_layers=layers)
    qmoe.save(model, folder)


def convert(source: str, scheme: str, folder: Path, data: object) -> tuple[int, int, int, float]:
    """The bytes of the result, of private memory and of resident memory, and the seconds."""
    private, resident = private_bytes(), counter("self/status", "VmRSS")
    peak = private

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, private_bytes())
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    size = qmoe.convert(source, folder, scheme, calibration=data).bytes_after
    seconds = time.perf_counter() - start
    return size, peak - private, counter("self/status", "VmHWM") - resident, seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument("--schemes", nargs="+", default=["w8a8", "w4a8"])
    parser.add_argument("--calibrate", type=Path, metavar="FILE")
    parser.add_argument("--layers", type=int, nargs="+", default=[None])
    args = parser.parse_args()

    print("| Model | Scheme | Result | Private | Resident | Time |\n|---|---|---|---|---|---|")
    for layers in args.layers:
        with tempfile.TemporaryDirectory() as scratch:
            source, label, data = args.model, Path(args.model).name, args.calibrate
            if layers:
                write(source := Path(scratch, "float"), layers)
                # These have no tokenizer, so each byte of the text is a token.
                label, data = f"{layers} layers", data and list(data.read_bytes())
            for scheme in args.schemes:
                *sizes, seconds = in_new_process(convert, source, scheme, Path(scratch, "to"), data)
                figures = " | ".join(f"{size / 1e6:,.0f} MB" for size in sizes)
                print(f"| {label} | `{scheme}` | {figures} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
