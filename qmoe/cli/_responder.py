"""A model that answers prompts in text, for `qmoe generate` and `qmoe chat`."""

import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

import qmoe
from qmoe._runtime.aliases import Json
from qmoe._runtime.devices import on_gpu
from qmoe.checkpoint import GENERATION_CONFIG, parse_json, read_side_files
from qmoe.cli._console import progress_bar
from qmoe.cli._loading import cache_dtype, load
from qmoe.cli._prefix_cache import PrefixCache, shared_length
from qmoe.cli._routes import find, generate, new_cache, outline
from qmoe.cli._sampling import sampling_from_config, sampling_from_flags
from qmoe.cli._transcript import Transcript
from qmoe.models import RepetitionPenalty, Sampler
from qmoe.text import ANSWER, Marks, Messages, StopStrings, Tokenizer, find_marks, split_reply


class Prompt(NamedTuple):
    """The tokens to continue, and how the reply to them will mark its reasoning.

    Attributes:
        lasting: how many of the tokens the next turn should share, if that needs to be known.
    """

    tokens: list[int]
    marks: Marks | None = None
    lasting: int = 0


@dataclass
class Response:
    """An answer and its figures, as ``--json`` prints them.

    Attributes:
        reasoning: what the model marked as such, which is not in `text`.
        tokens: all that were generated, with those of the stop token or string.
        finish_reason: "stop", or "length" if ``--max-new-tokens`` cut it off.
        stop: the ``--stop`` string that ended it, if one did.
        prompt_tokens: how many were read; `cached_tokens` more were in the cache already.
        prefill, decode: tokens per second. One token alone has no rate of decoding.
    """

    text: str
    reasoning: str | None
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
        if self.finish_reason == "length":
            when = " before the answer began" if self.reasoning and not self.text else ""
            facts += [f"cut off by --max-new-tokens{when}"]
        return f"[{'; '.join(facts)}; {self.backend} backend]"


class Responder:
    """Keeps a cache between prompts, and reads only the part of each that is new.

    It makes prompts before `load` is called, so that whatever is wrong is refused before that.
    """

    def __init__(self, args: Namespace, needs_template: bool) -> None:
        self.args, self.sampling = args, sampling_from_flags(args)
        self.folder = find(args.model, args.revision, args.mmap)
        model_type, self.vocab_size, self.recurrent = outline(self.folder)
        files = read_side_files(self.folder)
        self.tokenizer = Tokenizer.from_files(files, model_type, args.model)
        if needs_template and not self.tokenizer.can_chat:
            raise ValueError(f"{args.model}: has no chat template; use 'qmoe generate --raw'")
        self.generation_config = parse_json(files.get(GENERATION_CONFIG, b"{}"), GENERATION_CONFIG)

    def sample_as_checkpoint_asks(self) -> None:
        self.sampling |= sampling_from_config(self.generation_config, self.sampling)

    def describe_sampling(self) -> str:
        settings = [f"{name} {value:g}" for name, value in self.sampling.items() if value]
        greedy = Sampler(**self._filters()).temperature == 0
        return f"{'Greedy' if greedy else 'Sampling'}{': ' * bool(settings)}{', '.join(settings)}."

    def _filters(self) -> Json:
        return {name: v for name, v in self.sampling.items() if name != "repetition_penalty"}

    def raw_prompt(self, text: str) -> Prompt:
        return Prompt(self._known(self.tokenizer.encode(text)))

    def chat_prompt(self, messages: Messages) -> Prompt:
        tokens = self._known(self.tokenizer.encode_chat(messages))
        return Prompt(tokens, find_marks(self.tokenizer, messages))

    def turn_prompt(self, messages: Messages) -> Prompt:
        """`chat_prompt`, in a conversation that will go on."""
        prompt = self.chat_prompt(messages)
        if not self.recurrent:
            return prompt
        later = [*messages, *({"role": role, "content": "a"} for role in ("assistant", "user"))]
        shared = shared_length(prompt.tokens, self.tokenizer.encode_chat(later))
        return prompt._replace(lasting=max(shared - 1, 0))  # the last may merge with the answer

    def _known(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise ValueError(f"{self.args.model}: its tokenizer makes no tokens of the prompt")
        if (token := max(tokens)) >= self.vocab_size:
            raise ValueError(
                f"{self.args.model}: its tokenizer gives the token id {token}, but the model's "
                f"vocab_size is {self.vocab_size}"
            )
        return tokens

    def load(self) -> None:
        args = self.args
        self.model = load(args, self.folder)
        self.stop_strings = StopStrings(args.stop or ())
        # Special tokens and marks never reach the text, so --stop watches for them by id.
        added = self.tokenizer.added_tokens
        self.named_stops = {added[s]: s for s in self.stop_strings.strings if s in added}
        # The model knows the tokenizer's own too, unless only a SentencePiece file has its id.
        stops = {*self.model.stop_tokens, *self.tokenizer.stop_tokens, *self.named_stops}
        self.stop_tokens = {token for token in stops if 0 <= token < self.vocab_size}
        self.backend = qmoe.get_backend(args.device)
        self.max_new_tokens = args.max_new_tokens
        # On a GPU, each time that the cache grows costs a new CUDA graph.
        capacity = 4096 if on_gpu(torch.device(args.device)) else None
        self.prefix = PrefixCache(new_cache(self.model, 1, capacity, cache_dtype(args)))
        self.recurrent |= self.prefix.cache.recurrent  # a transformers model shows it only now
        if args.seed is not None:
            torch.manual_seed(args.seed)  # once, or every turn would repeat the same draws

    def respond(self, asked: Prompt, echo: bool = True) -> tuple[Response, dict[str, str]]:
        """The reply's figures, and the reply as a message. `echo` prints it as it comes."""
        prompt, marks, lasting = asked
        cached, pauses = self.prefix.begin(prompt, lasting)

        times, transcript = [time.perf_counter()], Transcript(echo)
        pieces = split_reply(self.tokenizer, marks, self._generate(prompt, cached, pauses, times))
        for text in self.stop_strings.cut(transcript.answer_of(pieces)):
            transcript.add_answer(text)
        transcript.end()

        tokens = self.prefix.tokens[len(prompt) :]
        stop = self.stop_strings.found or self.named_stops.get(tokens[-1])
        response = Response(
            text=transcript.fields[ANSWER],
            reasoning=transcript.reasoning,
            tokens=tokens,
            finish_reason="stop" if stop or tokens[-1] in self.stop_tokens else "length",
            stop=stop,
            prompt_tokens=len(prompt) - cached,
            cached_tokens=cached,
            prefill=(len(prompt) - cached) / (times[1] - times[0]),
            decode=(len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None,
            backend=self.backend,
        )
        return response, {"role": "assistant", **transcript.fields}

    def _generate(
        self, prompt: list[int], cached: int, pauses: list[int], times: list[float]
    ) -> Iterator[int]:
        """The tokens to decode. All are added to `prefix`, and their times to `times`.

        Args:
            pauses: the places in the prompt at which a snapshot is taken.
        """
        start, cache = cached, self.prefix.cache
        with progress_bar("Reading the prompt") as bar:

            def progress(done: int, _: int) -> None:
                if bar:
                    bar(start - cached + done, len(prompt) - cached)

            for end in pauses:
                if end > start:  # greedy, so that no random number is drawn
                    next(generate(self.model, prompt[start:end], 1, cache=cache, progress=progress))
                self.prefix.snapshot()
                start = end
            # The cached tokens count too, or the answer would depend on how many there are.
            strength = self.sampling.get("repetition_penalty", 1)
            penalty = RepetitionPenalty(strength, prompt[:start]) if strength != 1 else None
            for step in generate(
                self.model,
                prompt[start:],
                self.max_new_tokens,
                logits_processor=penalty,
                stop_tokens=self.stop_tokens,
                cache=cache,
                progress=progress,
                **self._filters(),
            ):
                times.append(time.perf_counter())
                self.prefix.tokens.append(token := int(step))
                if token not in self.stop_tokens:
                    yield token
