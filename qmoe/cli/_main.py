"""The arguments, and the exit status."""

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

import qmoe
from qmoe._runtime.devices import usable_device
from qmoe.checkpoint import ACTIVATIONS
from qmoe.cli import _bench, _eval, _generate, _inspect, _quantize, _serve
from qmoe.cli._errors import describe
from qmoe.cli._input import BOM
from qmoe.cli._sampling import Default
from qmoe.kernels import BACKENDS

_ACTIVATIONS = list(filter(None, ACTIVATIONS))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"qmoe: error: {' '.join(message.split())} (see '{self.prog} --help')\n")


def _integer(kind: str, allowed: range) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if (number := int(text)) in allowed:
                return number
        raise argparse.ArgumentTypeError(f"expected {kind}, got {text!r}")

    return parse


_positive = _integer("a positive integer", range(1, 2**63))
_top_k = _integer("a positive integer, or 0 for all tokens", range(2**63))
_seed = _integer("an integer of at most 64 bits", range(-(2**63), 2**64))
# OpenMP aborts the process when it cannot start a thread.
_threads = _integer("a positive integer up to 4096", range(1, 4097))


def _text(text: str) -> str:
    return text.removeprefix(BOM)  # which "$(cat FILE)" brings along


def _scheme(text: str) -> qmoe.Scheme:
    try:
        return qmoe.Scheme.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _override(text: str) -> tuple[str, qmoe.Scheme | None]:
    pattern, _, scheme = (part.strip() for part in text.rpartition("="))
    if not pattern:
        raise argparse.ArgumentTypeError(f"expected PATTERN=SCHEME, got {text!r}")
    return pattern, None if scheme == "float" else _scheme(scheme)


def _file(text: str) -> Path:
    if not (path := Path(text).expanduser()).exists() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text}: no such file")
    return path


def _stop_string(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected some text")
    return text


def _add_generation(sub: argparse.ArgumentParser, as_checkpoint: bool) -> None:
    add, asked = sub.add_argument, "as the checkpoint asks, or else " if as_checkpoint else ""
    add("--system", type=_text, metavar="TEXT", help="a system message")
    add("--max-new-tokens", type=_positive, default=512, metavar="N", help="default: 512")
    add(
        "--stop",
        type=_stop_string,
        action="append",
        metavar="TEXT",
        help="end an answer before this text; may be repeated",
    )
    add("--temperature", type=float, metavar="T", help=f"0 is greedy (default: {asked}greedy)")
    add("--top-k", type=_top_k, metavar="K", help="sample among K tokens, or 0 for all")
    add("--top-p", type=float, metavar="P", help="sample within probability P")
    add(
        "--min-p", type=float, metavar="P", help="sample among tokens P times as likely as the best"
    )
    add(
        "--repetition-penalty",
        type=float,
        default=Default(1),
        metavar="R",
        help="above 1, tokens that the conversation already holds are less likely "
        f"(default: {asked}1)",
    )
    add("--seed", type=_seed, metavar="N", help="for repeatable sampling")


def _add_evaluation(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("--text", required=True, type=_file, metavar="FILE", help="plain text or JSON Lines")
    add("--reference", metavar="MODEL", help="to compare with (default with --scheme: MODEL)")
    add("--window", type=_positive, default=512, metavar="N", help="in tokens (default: 512)")
    add("--max-windows", type=_positive, metavar="N", help="default: the whole text")
    add("--layers", action="store_true", help="show each layer's error and changes of routing")
    add("--plot", metavar="IMAGE", help="draw those too, into a .png, .svg or .pdf")
    add("--json", action="store_true", help="print the figures as JSON")


def _add_calibration(sub: argparse.ArgumentParser) -> None:
    add, tokens = sub.add_argument, qmoe.Calibration.tokens
    add("--calibrate", type=_file, metavar="FILE", help="fit the rounding to this text")
    add("--calibration-tokens", type=_positive, metavar="N", help=f"at most (default: {tokens})")
    add("--no-smoothing", action="store_true", help="calibrate without rescaling any channel")
    add("--field", metavar="NAME", help="of JSON Lines (default: text, content or messages)")


def _add_mapping(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--mmap",
        action="store_true",
        help="map the weights in place of reading them; MODEL is from 'quantize --target mmap'",
    )


def _add_serving(sub: argparse.ArgumentParser) -> None:
    sub.description = _serve.serve.__doc__
    sub.add_argument("model", metavar="MODEL", help="a folder, or a name on huggingface.co")
    sub.add_argument(
        "options",
        nargs=argparse.REMAINDER,
        help="those of 'transformers serve', such as --port; 'qmoe serve MODEL --help' lists them",
    )
    _add_mapping(sub)
    sub.set_defaults(run=_serve.serve)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="qmoe", description="Run and quantize Mixture-of-Experts models.")
    parser.add_argument("--version", action="version", version=f"qmoe {qmoe.__version__}")
    parser.set_defaults(threads=None, backend=None, activations=None, device="cpu", dtype=None)
    parser.set_defaults(calibrate=None, calibration_tokens=None, no_smoothing=False, field=None)
    parser.set_defaults(lora=None, cache_dtype=None, mmap=False, experts_device=None)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        sub.add_argument("model", metavar="MODEL", help="a folder, or a name on huggingface.co")
        sub.add_argument("--revision", metavar="REV", help="a branch, tag or commit of that name")
        sub.set_defaults(run=run)
        return sub

    generate = command("generate", _generate.generate)
    chat = command("chat", _generate.chat)
    quantize = command("quantize", _quantize.quantize)
    inspect = command("inspect", _inspect.inspect)
    evaluate = command("eval", _eval.evaluate)
    bench = command("bench", _bench.bench)
    _add_serving(commands.add_parser("serve", help=_serve.serve.__doc__))

    generate.add_argument(
        "--prompt", required=True, type=_text, metavar="TEXT", help="or - for standard input"
    )
    generate.add_argument("--raw", action="store_true", help="continue the text: no chat template")
    generate.add_argument(
        "--json", action="store_true", help="print the answer and figures as JSON"
    )
    inspect.add_argument("--json", action="store_true", help="print the figures as JSON")
    quantize.add_argument("folder", metavar="FOLDER", help="where to write the quantized model")
    quantize.add_argument(
        "--target",
        choices=["vllm", "mmap"],
        help="write a folder that vLLM takes, or one for --mmap",
    )
    quantize.add_argument(
        "--activations", choices=_ACTIVATIONS, help="give a packed checkpoint's weights these"
    )
    quantize.add_argument(
        "--size", help="choose schemes so that the weights take at most this, such as 620MB or 4GiB"
    )
    _add_evaluation(evaluate)
    for sub in (generate, chat, quantize, evaluate, bench):
        default = _quantize.DEFAULT_SCHEME if sub is quantize else None
        sub.add_argument(
            "--scheme",
            type=_scheme,
            default=default,
            help=f"such as w8a8 or w4a8 (default: {default or 'the model as it is stored'})",
        )
        sub.add_argument(
            "--override",
            type=_override,
            action="append",
            metavar="PATTERN=SCHEME",
            help="another scheme, or float, for some modules, as in '*.self_attn=w8a16'",
        )
        sub.add_argument("--threads", type=_threads, metavar="N", help="default: torch's")
    for sub in (generate, chat, quantize, evaluate):
        sub.add_argument(
            "--lora",
            metavar="ADAPTER",
            help=f"{'merge' if sub is quantize else 'apply'} this adapter: qmoe's file, PEFT's "
            "folder, or a name on huggingface.co",
        )
    for sub in (quantize, evaluate):
        _add_calibration(sub)
    for sub in (generate, chat, evaluate, bench):
        sub.add_argument("--device", default="cpu", help="such as cuda or cuda:1 (default: cpu)")
        _add_mapping(sub)
        sub.add_argument(
            "--experts-device",
            choices=["cpu", "auto"],
            help="beside --device, keep the routed experts on the CPU: all, or with auto those "
            "that do not fit",
        )
        sub.add_argument(
            "--dtype",
            choices=["float32", "bfloat16", "float16"],
            help="of the activations (default: bfloat16 on a GPU; on a CPU float32, or as it was "
            "saved)",
        )
        sub.add_argument(
            "--cache-dtype",
            choices=["float32", "bfloat16", "float16", "int8"],
            help="of the stored keys and values; a smaller one decodes long contexts faster "
            "(default: that of the activations)",
        )
        sub.add_argument("--backend", choices=BACKENDS, help="default: the fastest")
        sub.add_argument(
            "--activations",
            choices=_ACTIVATIONS,
            help="int8 runs a weight-only checkpoint faster, and fp8 gives FP8 weights 8-bit "
            "products on a GPU (default: as it was written, but float for others' FP8 files)",
        )
    for sub in (generate, chat):
        _add_generation(sub, as_checkpoint=sub is chat)
    for flag, count in (("--prompt-tokens", 512), ("--new-tokens", 64), ("--repeats", 3)):
        bench.add_argument(
            flag, type=_positive, default=count, metavar="N", help=f"default: {count}"
        )
    bench.add_argument(
        "--context", type=_positive, metavar="N", help="decode after N tokens (default: none)"
    )
    bench.add_argument(
        "--batch", type=_positive, default=1, metavar="N", help="decode N sequences at once"
    )
    bench.add_argument("--json", action="store_true", help="print every run's figures as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. QMOE_DEBUG=1 shows tracebacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # By lines, so that a write fails here and not while Python shuts down.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        args = _parser().parse_args(argv)
        usable_device(args.device)  # before anything is downloaded
        if args.threads:
            torch.set_num_threads(args.threads)
        with qmoe.use_backend(args.backend), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
            args.run(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has gone, as `head` does
        return 141
    except Exception as error:
        if os.environ.get("QMOE_DEBUG"):
            raise
        with contextlib.suppress(OSError):
            print(f"qmoe: error: {describe(error)}", file=sys.stderr)
        return 1
    finally:
        _drop_unwritable_output()
    return 0


def _drop_unwritable_output() -> None:
    """Or Python tries again on its way out, complains, and changes the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
