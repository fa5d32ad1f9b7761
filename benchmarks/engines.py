"""Whole models: qmoe's, and those of llama.cpp and its forks, in tokens per second."""

import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import qmoe
from qmoe.cli import _bench as bench
from qmoe.kernels.cpu import _library as library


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


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(done.args)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


class Ours:
    name = "qmoe"

    def __init__(self, folder: Path) -> None:
        self.folder, self.model, self._caches = folder, qmoe.load(folder), {}
        bench.prefill_rate(self.model, 64)  # warm-up

    def rate(self, case: Case) -> float:
        if case.prompt:
            return bench.prefill_rate(self.model, case.prompt)
        if case not in self._caches:
            self._caches = {case: bench.warm_cache(self.model, case.context, case.batch)}
        return bench.decode_rate(self.model, case.steps, self._caches[case])

    def python_share(self, steps: int) -> float:
        """The part of a step of `qmoe.generate` that is spent outside the compiled kernels."""
        run, inside, shares = library.run, 0.0, []

        def timed(*arguments: object) -> None:
            nonlocal inside
            start = time.perf_counter()
            run(*arguments)
            inside += time.perf_counter() - start

        with mock.patch.object(library, "run", timed):
            start = time.perf_counter()
            for _ in qmoe.generate(self.model, [1], steps, stop_tokens=()):
                now = time.perf_counter()
                shares.append(1 - inside / (now - start))
                start, inside = now, 0.0
        return median(shares)

    def first_token(self, threads: int) -> float:
        """Seconds in a new process, from the end of the imports, with a prompt of 16 tokens."""
        program = (
            f"import sys, time, torch, qmoe; torch.set_num_threads({threads})\n"
            "start = time.perf_counter()\n"
            "next(qmoe.generate(qmoe.load(sys.argv[1]), list(range(16)), 1))\n"
            "print(time.perf_counter() - start)"
        )
        return float(output_of(sys.executable, "-c", program, self.folder))


class Peer:
    """A llama-bench with its options. Unless they say, flash attention is on where it is faster."""

    def __init__(self, described: str, gguf: str, threads: int) -> None:
        name, command = re.fullmatch(r"(?:([^=\s]+)=)?(.*)", described).groups()
        self.name, (program, *options) = name or "llama.cpp", shlex.split(command)
        self._bench, self._options = Path(program), ["-m", gguf, "-t", threads, *options]
        self._batched = self._bench.with_stem("llama-batched-bench")
        usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
        # The forks that lack this also give every sequence the same token, and so the same experts.
        self._recent, self._flash = "--n-depth" in usage, {}

    def can_run(self, case: Case) -> bool:
        if case.batch > 1:
            return self._recent and self._batched.exists()
        return self._recent or not case.context

    def rate(self, case: Case) -> float:
        if {"-fa", "--flash-attn"} & set(self._options):
            return self._run(case)
        if case not in self._flash:
            trials = [
                (self._run(case, "-fa", on), on) for on in (0, 1, 1, 0)[: 2 if case.context else 4]
            ]
            self._flash[case] = max(trials)[1]
        return self._run(case, "-fa", self._flash[case])

    def _run(self, case: Case, *more: object) -> float:
        if case.batch > 1:
            sizes = "-c", case.batch * 256, "-npp", 1, "-ntg", case.steps, "-npl", case.batch
            text = output_of(
                self._batched, *self._options, *more, *sizes, "--output-format", "jsonl"
            )
            return json.loads(text[text.index("{") :])["speed_tg"]
        sizes = "-p", case.prompt, "-n", case.steps, *(("-d", case.context) if case.context else ())
        repeats = 1 if case.prompt else 2
        text = output_of(self._bench, *self._options, *more, *sizes, "-r", repeats, "-o", "json")
        return json.loads(text[text.index("[") :])[0]["avg_ts"]
