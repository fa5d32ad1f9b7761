"""A model that answers prompts in text, for `qmoe generate` and `qmoe chat`."""

import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import qmoe
from qmoe._runtime.devices import on_gpu
from qmoe.checkpoint import find_model, read_config
from qmoe.cli._console import load, progress_bar
from qmoe.models import RepetitionPenalty, Sampler, family_of
from qmoe.text import StopStrings, Tokenizer


@dataclass
class Response:
    """An answer and its figures, as ``--json`` prints them.

    Attributes:
        tokens: all that were generated, with those of the stop token or string.
        finish_reason: "stop", or "length" if ``--max-new-tokens`` cut it off.
        stop: the ``--stop`` string that ended it, if one did.
        prompt_tokens: how many were read; `cached_tokens` more were in the cache already.
        prefill, decode: tokens per second. One token alone has no rate of decoding.
    """

    text: str
    tokens: list[int]
    finish_reason: str
    stop: str | None
    prompt_tokens: int
    cached_tokens: int
    prefill: float
    decode: float | None
    backend: str

    def summary(self) -> str:
        facts = [f"read {self.prompt_tokens} tokens at {self.prefill:.1f} tokens/s"]
        facts += [f"{self.cached_tokens} more were cached"] if self.cached_tokens else []
        rate = "" if self.decode is None else f" at {self.decode:.1f} tokens/s"
        facts += [f"wrote {len(self.tokens)}{rate}"]
        facts += ["cut off by --max-new-tokens"] if self.finish_reason == "length" else []
        return f"[{'; '.join(facts)}; {self.backend} backend]"


class Responder:
    """Keeps a cache between prompts, and reads only the part of each that is new."""

    def __init__(self, args: Namespace, needs_template: bool) -> None:
        names = "temperature", "top_k", "top_p", "min_p"
        self.sampling = {name: getattr(args, name) for name in names}
        # Bad options are refused before the long part.
        Sampler(**self.sampling)
        self.penalty = RepetitionPenalty(args.repetition_penalty).penalty
        folder = find_model(args.model)
        family_of(model_type := read_config(folder).get("model_type"))
        self.tokenizer = Tokenizer(folder, model_type)
        if needs_template and not self.tokenizer.can_chat:
            raise ValueError(f"{args.model}: has no chat template; use 'qmoe generate --raw'")
        self.model = load(args, folder)

        self.stop_strings = StopStrings(args.stop or ())
        # Special tokens are never decoded, so those named by --stop are watched for by id.
        special = self.tokenizer.special_tokens
        self.named_stops = {special[s]: s for s in self.stop_strings.strings if s in special}
        self.stop_tokens = self.tokenizer.stop_tokens.union(
            self.model.stop_tokens, self.named_stops
        )
        self.backend = qmoe.get_backend(args.device)
        self.max_new_tokens = args.max_new_tokens
        # On a GPU, each time that the cache grows costs a new CUDA graph.
        self.cache = qmoe.KVCache(1, capacity=4096 if on_gpu(torch.device(args.device)) else None)
        self.history: list[int] = []  # the cache holds a prefix of these
        if args.seed is not None:
            torch.manual_seed(args.seed)  # once, or every turn would repeat the same draws

    def respond(self, prompt: list[int], echo: bool = True) -> Response:
        """With `echo`, the text is printed as it comes."""
        # A template or a stop string may have rewritten earlier turns, so only the tokens that
        # still agree are kept.
        usable = min(self.cache.lengths[0], len(prompt) - 1)
        cached = next((i for i in range(usable) if prompt[i] != self.history[i]), usable)
        self.cache.truncate(cached)
        self.history = list(prompt)

        times, pieces = [time.perf_counter()], []
        stream = self.tokenizer.stream(self._generate(prompt, cached, times))
        for piece in self.stop_strings.cut(stream):
            pieces.append(piece)
            if echo:
                print(piece, end="", flush=True)
        if echo:
            print(flush=True)

        tokens = self.history[len(prompt) :]
        stop = self.stop_strings.found or self.named_stops.get(tokens[-1])
        return Response(
            text="".join(pieces),
            tokens=tokens,
            finish_reason="stop" if stop or tokens[-1] in self.stop_tokens else "length",
            stop=stop,
            prompt_tokens=len(prompt) - cached,
            cached_tokens=cached,
            prefill=(len(prompt) - cached) / (times[1] - times[0]),
            decode=(len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None,
            backend=self.backend,
        )

    def _generate(self, prompt: list[int], cached: int, times: list[float]) -> Iterator[int]:
        """The tokens to decode. All are added to `history`, and their times to `times`."""
        # The cached tokens count too, or the answer would depend on how many there are.
        penalty = RepetitionPenalty(self.penalty, prompt[:cached]) if self.penalty != 1 else None
        with progress_bar("Reading the prompt") as progress:
            for step in qmoe.generate(
                self.model,
                prompt[cached:],
                self.max_new_tokens,
                logits_processor=penalty,
                stop_tokens=self.stop_tokens,
                cache=self.cache,
                progress=progress,
                **self.sampling,
            ):
                times.append(time.perf_counter())
                self.history.append(token := int(step))
                if token not in self.stop_tokens:
                    yield token
