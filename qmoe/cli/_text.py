"""`qmoe generate` and `qmoe chat`."""

import codecs
import contextlib
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

import torch

import qmoe
from qmoe.checkpoint import find_model, read_config
from qmoe.cli._console import load, note, progress_bar
from qmoe.models import Sampler, family_of
from qmoe.text import Messages, Tokenizer


def generate(args: Namespace) -> None:
    """Answer one prompt."""
    prompt = _read_stdin() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise ValueError("--prompt: expected some text")
    if args.raw and args.system:
        raise ValueError("--system: needs the chat template, which --raw leaves out")
    speaker = _Speaker(args, needs_template=bool(args.system))
    if args.raw or not speaker.tokenizer.can_chat:
        speaker.answer(speaker.tokenizer.encode(prompt))
    else:
        messages = [*_opening(args), {"role": "user", "content": prompt}]
        speaker.answer(speaker.tokenizer.encode_chat(messages))


def chat(args: Namespace) -> None:
    """Talk with a model, which keeps its cache between turns."""
    speaker, messages = _Speaker(args, needs_template=True), _opening(args)
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing)
        note("Ctrl-C stops an answer, /clear starts again, /exit or Ctrl-D leaves.")
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if interactive:
                continue  # drops the line, as a shell does
            raise
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            messages = _opening(args)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = speaker.answer(speaker.tokenizer.encode_chat(asked))
                messages = [*asked, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                note("\n[stopped; that turn is forgotten]")


def _read_stdin() -> str:
    if not hasattr(sys.stdin, "buffer"):
        return sys.stdin.read().removeprefix("\ufeff")
    data = sys.stdin.buffer.read()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    return data.decode("utf-16" if wide else "utf-8-sig", "surrogateescape")


def _opening(args: Namespace) -> Messages:
    return [{"role": "system", "content": args.system}] if args.system else []


class _Speaker:
    """A model that prints its answers, and reads only the part of a prompt that is new to it."""

    def __init__(self, args: Namespace, needs_template: bool) -> None:
        self.options = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p")}
        Sampler(**self.options, seed=None)  # refuse bad options before the long part
        folder = find_model(args.model)
        family_of(model_type := read_config(folder).get("model_type"))
        self.tokenizer = Tokenizer(folder, model_type)
        if needs_template and not self.tokenizer.can_chat:
            raise ValueError(f"{args.model}: has no chat template; use 'qmoe generate --raw'")
        self.model = load(args, folder)
        self.stops = self.tokenizer.stop_tokens.union(self.model.stop_tokens)
        self.backend = qmoe.get_backend(args.device)
        self.limit = args.max_new_tokens
        self.cache = qmoe.KVCache(1)
        self.seen: list[int] = []  # the cache holds a prefix of these
        if args.seed is not None:
            torch.manual_seed(args.seed)  # once, or every turn would repeat the same draws

    def answer(self, prompt: list[int]) -> str:
        # A template may rewrite earlier turns, so only the tokens that still agree are kept.
        usable = min(self.cache.lengths[0], len(prompt) - 1)
        kept = next((i for i in range(usable) if prompt[i] != self.seen[i]), usable)
        self.cache.truncate(kept)
        self.seen = list(prompt)

        times = [time.perf_counter()]
        pieces = []
        for piece in self.tokenizer.stream(self._continue(prompt[kept:], times)):
            print(piece, end="", flush=True)
            pieces.append(piece)
        print(flush=True)

        read, written = len(prompt) - kept, len(times) - 1
        facts = [f"read {read} tokens at {read / (times[1] - times[0]):.1f} tokens/s"]
        facts += [f"{kept} more were cached"] if kept else []
        rate = f" at {(written - 1) / (times[-1] - times[1]):.1f} tokens/s" if written > 1 else ""
        facts += [f"wrote {written}{rate}"]
        facts += [] if self.seen[-1] in self.stops else ["cut off by --max-new-tokens"]
        note(f"[{'; '.join(facts)}; {self.backend} backend]")
        return "".join(pieces)

    def _continue(self, tokens: list[int], times: list[float]) -> Iterator[int]:
        with progress_bar("Reading the prompt") as progress:
            for step in qmoe.generate(
                self.model,
                tokens,
                self.limit,
                stop_tokens=self.stops,
                cache=self.cache,
                progress=progress,
                **self.options,
            ):
                times.append(time.perf_counter())
                self.seen.append(token := int(step))
                if token not in self.stops:
                    yield token
