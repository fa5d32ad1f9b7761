"""Whole models: qmoe's, and those of llama.cpp and its forks, in tokens per second."""

import json
import math
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple
from unittest import mock

import torch

import qmoe
from qmoe.cli import _bench as bench
from qmoe.kernels.cpu import _library as library

WINDOW = 512  # tokens, of which the second half give a perplexity
TOLERANCE = 1.25  # two roundings to 4 bits differ by a few percent there, and a wrong model by far
CONTENDING = (
    0.85  # a peer's setting is dropped once it is below this share of its best in all cases
)
DECODES = 2  # in a run, since one is short and so unsteady


class Case(NamedTuple):
    prompt: int = 0  # tokens to read; without any, `steps` are decoded
    steps: int = 0
    context: int = 0
    batch: int = 1

    def __str__(self) -> str:
        if self.prompt:
            return f"prefill, {self.prompt:,} tokens"
        after = f" after {self.context:,} tokens" if self.context else ""
        return f"decode{after}" + (f", {self.batch} sequences" if self.batch > 1 else "")


Rates = dict[Case, float]
Setting = tuple[str, ...]  # options of llama-bench


def run(*command: object, cwd: str | None = None) -> subprocess.CompletedProcess:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", cwd=cwd)
    if done.returncode:
        sys.exit(f"{shlex.join(done.args)} failed:\n{done.stderr[-2000:]}")
    return done


def after_prompt(cases: Sequence[Case]) -> Case | None:
    """The last case, if it decodes after a context. The first is then that context's prefill."""
    return cases[-1] if cases[-1].context else None


class Ours:
    """A saved model, timed through `qmoe.generate` as `qmoe bench` does it.

    Args:
        cache_dtype: for a long context. The other cases run on the cache that `generate` makes.
    """

    name = "qmoe"

    def __init__(self, folder: Path, cache_dtype: torch.dtype | None = None) -> None:
        self.folder, self.model, self._cache_dtype = folder, qmoe.load(folder), cache_dtype
        bench.rates(self.model, 64, bench.WARM_UP_STEPS)

    def rates(self, cases: Sequence[Case]) -> Rates:
        """Each call of `generate` has a new cache."""
        if long := after_prompt(cases):
            cache = bench.cache_for(self.model, long.context + long.steps, 1, self._cache_dtype)
            both = bench.rates(self.model, long.context, long.steps, cache=cache)
            return dict(zip(cases, both, strict=True))
        return {case: self._rate(case) for case in cases}

    def _rate(self, case: Case) -> float:
        if case.prompt:
            return bench.rates(self.model, case.prompt, 0)[0]
        return mean(bench.rates(self.model, 1, case.steps, case.batch)[1] for _ in range(DECODES))

    def warm_up(self, case: Case) -> None:
        """Record its step, which a process does once for each batch size and kind of cache."""
        cache = bench.cache_for(self.model, 8, 1, self._cache_dtype) if case.context else None
        bench.rates(self.model, 1, bench.WARM_UP_STEPS, case.batch, cache)

    def perplexity(self, text: Path) -> float:
        return qmoe.evaluate(self.model, text, window=WINDOW, max_windows=1).perplexity

    def python_share(self, steps: int) -> float:
        """The part of a decode that is spent outside the model's kernels, sampling included."""
        call, inside = library.run, 0.0

        def timed(compiled: object, kernel: str, arguments: bytes) -> None:
            nonlocal inside
            start = time.perf_counter()
            call(compiled, kernel, arguments)
            inside += (time.perf_counter() - start) * (kernel != "qmoe_argmax")

        next(tokens := qmoe.generate(self.model, [1], 1 + steps, stop_tokens=()))
        with mock.patch.object(library, "run", timed):
            times = [time.perf_counter(), *(time.perf_counter() for _ in tokens)]
        return 1 - inside / (times[-1] - times[0])

    def first_token(self, threads: int) -> float:
        """Seconds in a new process, from the end of the imports, with a prompt of 16 tokens."""
        program = (
            f"import sys, time, torch, qmoe; torch.set_num_threads({threads})\n"
            "start = time.perf_counter()\n"
            "next(qmoe.generate(qmoe.load(sys.argv[1]), list(range(16)), 1))\n"
            "print(time.perf_counter() - start)"
        )
        return float(run(sys.executable, "-c", program, self.folder).stdout)


class Peer:
    """A llama-bench with its options, and the programs that lie beside it."""

    def __init__(self, described: str, gguf: str, threads: int) -> None:
        name, command = re.fullmatch(r"(?:([^=\s]+)=)?(.*)", described).groups()
        self.name, (program, *self._own) = name or "llama.cpp", shlex.split(command)
        self._bench, self._gguf = Path(shutil.which(program) or program).absolute(), gguf
        self._model = "-m", Path(gguf).absolute(), "-t", threads
        self._batched = self._bench.with_stem("llama-batched-bench")
        usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
        # The forks that lack this also give every sequence the same token, and so the same experts.
        self._recent = "--n-depth" in usage

    def check(self, text: Path, expected: float) -> float:
        """Its perplexity. It exits unless that is about qmoe's, `expected`, on the same tokens."""
        program = self._bench.with_stem("llama-perplexity")
        if not program.exists():
            sys.exit(f"{self.name}: cannot be checked, since {program} is missing")
        sizes = "-c", WINDOW, "-b", WINDOW, "--chunks", 1
        with tempfile.TemporaryDirectory() as scratch:  # where it may leave its log
            done = run(program, *self._model, "-f", Path(text).absolute(), *sizes, cwd=scratch)
        printed = re.search(r"Final estimate: PPL.* = (\S+) \+/-", done.stdout + done.stderr)
        found = float(printed[1]) if printed else math.nan
        if not expected / TOLERANCE <= found <= expected * TOLERANCE:
            sys.exit(
                f"{self.name}: its perplexity with {self._gguf} is {found:.2f}, where qmoe's is "
                f"{expected:.2f}. It does not compute this model, so its speed would mean nothing."
            )
        return found

    def settings(self, cases: Sequence[Case]) -> list[Setting]:
        """Those worth trying, apart from what its own options fix. None if it cannot run these."""
        if cases[-1].batch > 1 and not (self._recent and self._batched.exists()):
            return []
        settings = [("-fa", "0"), ("-fa", "1")]
        if after_prompt(cases):  # a quantized cache needs flash attention
            settings.append(("-fa", "1", "-ctk", "q8_0", "-ctv", "q8_0"))
        fixed = {"-fa", "--flash-attn", "-ctk", "--cache-type-k", "-ctv", "--cache-type-v"}
        return [()] if fixed & set(self._own) else settings

    def rates(self, cases: Sequence[Case], setting: Setting) -> Rates:
        options = *self._model, *self._own, *setting
        if (last := cases[-1]).batch > 1:
            sizes = "-c", last.batch * 256, "-npp", 1, "-ntg", last.steps, "-npl", last.batch
            text = run(self._batched, *options, *sizes, "--output-format", "jsonl").stdout
            return {last: json.loads(text[text.index("{") :])["speed_tg"]}
        if after_prompt(cases):
            return dict(zip(cases, self._long(last, options), strict=True))
        prompt, steps = max(c.prompt for c in cases), max(c.steps for c in cases)
        tests, _ = self._tests(*options, "-p", prompt, "-n", ",".join([str(steps)] * DECODES))
        return {c: mean(t["avg_ts"] for t in tests if t["n_prompt"] == c.prompt) for c in cases}

    def _long(self, case: Case, options: Sequence[object]) -> tuple[float, float]:
        """Its rates for reading a context and for decoding after it."""
        if self._recent:
            [prefill], _ = self._tests(*options, "-p", case.context, "-n", 0)
            [decode], _ = self._tests(*options, "-p", 0, "-n", case.steps, "-d", case.context)
            return prefill["avg_ts"], decode["avg_ts"]
        # ik_llama.cpp's log has the time of the context, which then need not be read twice.
        sizes = "-p", 0, "-n", 0, "-gp", f"{case.context},{case.steps}"
        [decode], log = self._tests(*options, *sizes, "-v")
        ms, tokens = re.search(r"prompt eval time = *([\d.]+) ms / *(\d+) tokens", log).groups()
        return int(tokens) / float(ms) * 1000, decode["avg_ts"]

    def _tests(self, *options: object) -> tuple[list[dict], str]:
        done = run(self._bench, *options, "-r", 1, "-o", "json")
        return json.loads(done.stdout[done.stdout.index("[") :]), done.stderr


class Result(NamedTuple):
    """A peer's best setting for a case, with its rate and qmoe's in each round."""

    setting: Setting
    theirs: list[float]
    ours: list[float]

    @property
    def ratios(self) -> list[float]:
        return [own / other for own, other in zip(self.ours, self.theirs, strict=True)]


def race(
    ours: Callable[[Sequence[Case]], Rates], peers: list[Peer], cases: list[Case], rounds: int
) -> tuple[Rates, dict[Case, dict[str, Result]]]:
    """qmoe's median rates, and each peer's results. qmoe runs before and after a peer's turn."""
    runs = {peer: {s: [] for s in tried} for peer in peers if (tried := peer.settings(cases))}
    own, around = [ours(cases)], {peer: [] for peer in runs}
    for _ in range(rounds):
        for peer, settings in runs.items():
            for setting, found in settings.items():
                found.append(peer.rates(cases, setting))
            own.append(ours(cases))
            around[peer].append({case: (own[-2][case] + own[-1][case]) / 2 for case in cases})
            runs[peer] = _contenders(settings)
        if not runs:
            own.append(ours(cases))

    def result(peer: Peer, case: Case) -> Result:
        setting, found = max(runs[peer].items(), key=lambda item: _medians(item[1])[case])
        return Result(setting, [r[case] for r in found], [r[case] for r in around[peer]])

    return _medians(own), {case: {peer.name: result(peer, case) for peer in runs} for case in cases}


def _medians(runs: list[Rates]) -> Rates:
    return {case: median(rates[case] for rates in runs) for case in runs[0]}


def _contenders(settings: dict[Setting, list[Rates]]) -> dict[Setting, list[Rates]]:
    rates = {setting: _medians(found) for setting, found in settings.items()}

    def contends(setting: Setting, case: Case) -> bool:
        return rates[setting][case] >= CONTENDING * max(other[case] for other in rates.values())

    return {s: found for s, found in settings.items() if any(contends(s, c) for c in rates[s])}
