"""Deciding, for each call, whether to replay it, to record it, or to run it as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from qmoe._runtime.devices import capturing
from qmoe.cache import Arena, Cache, Step
from qmoe.capture._arguments import GRADIENTS, Arguments, settings, stream, why_not_here
from qmoe.capture._reach import Unwatched
from qmoe.capture._recording import Recording
from qmoe.capture._stepping import Stepping
from qmoe.capture._watch import Watch

_Result = TypeVar("_Result")

_CPU = torch.device("cpu")
_MOST_FORMS = 8  # of calls, whose recordings each hold a step's activations
_WORTHWHILE = 8  # replays that repay a recording
_LONGEST_WAIT = 1024  # plain steps between two tries


class CaptureStatus(NamedTuple):
    """How a call ran.

    Attributes:
        how: "replayed", "recorded", or "plain" for an ordinary call of the model.
        why: the reason for a new recording or a plain call; None for a replay.
    """

    how: str
    why: str | None = None


_REPLAYED = CaptureStatus("replayed")


@dataclass
class _Form:
    """What is known of calls with certain shapes and settings.

    Attributes:
        idle: its recordings that no thread is using.
        wait: plain steps before the next try to record, and `why`.
    """

    idle: list[Recording] = field(default_factory=list)
    wait: int = 1  # the first step compiles kernels and fills caches, which no later one repeats
    why: str = "the first step of a new shape warms up"
    refusals: int = 0

    def take(self) -> Recording | None:
        try:
            return self.idle.pop()
        except IndexError:  # asking first would race with other threads
            return None

    def refuse(self, why: str) -> None:
        self.refusals += 1
        self.wait, self.why = min(16**self.refusals, _LONGEST_WAIT), why


class _ReplayError(Exception):
    """A replay stopped. A plain call will raise the real error, if there is one."""


class Replayer(Unwatched):
    """The recordings of one function. A copy or a pickle of it starts without any.

    Args:
        only_ours: record only what qmoe itself wrote, for a user who has not asked for it.
        trusted: further packages, whose code then counts as qmoe's.
    """

    def __init__(self, only_ours: bool = False, trusted: tuple[str, ...] = ()) -> None:
        self._trusted = trusted
        self.only_ours, self.status = only_ours, CaptureStatus("plain", "it has not been called")
        self._pause = self._waste = self._replays = 0
        self._why_new = "it is the first recording of this shape"
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (self.only_ours, self._trusted)

    def forget(self) -> None:
        self._watch: Watch | None = None
        self._forms: dict[Hashable, _Form] = {}
        self._arena: Arena | None = None

    def lend_memory(self, cache: Cache, device: torch.device) -> None:
        """Give a new cache on a GPU the memory of the last one, so that its graphs serve again."""
        if why_not_here(device):
            return
        arena, place = self._arena, (device, stream(device))
        if arena is None or (arena.device, arena.stream) != place or not Step(cache).borrow(arena):
            Step(cache).borrow(arena := Arena(*place))
            self._arena = arena  # one that is still in use goes with its cache

    def stamp(self, parts: Sequence[object], device: torch.device) -> object:
        """All that a replay depends on besides its arguments, to compare. None if none may run."""
        watch = self._replayable(parts, device)
        return watch and (watch, settings(device), watch.versions())

    def _replayable(self, parts: Sequence[object], device: torch.device) -> Watch | None:
        """The watch, if the model is as it was recorded and nothing forbids a replay."""
        if capturing() or why_not_here(device) or self._check(parts):
            return None
        watch = self._watch
        if watch is None or watch.hooked() or (self.only_ours and watch.foreign):
            return None
        return None if watch.wants_gradient() else watch

    def replay_tokens(
        self,
        parts: Sequence[object],
        call: Hashable,
        cache: Cache,
        tokens: Sequence[int],
        read: Callable[[Tensor], _Result],
    ) -> _Result | None:
        """In inference mode on a CPU: replay a call from token ids to logits, if all is ready.

        Args:
            call: its `call_form`.
            read: gets the recording's own logits, ``[B, V]``, which the next replay overwrites.

        Returns:
            What `read` does. Or None, and then the step is still to be made by `call`.
        """
        if self.status is not _REPLAYED or not self._replayable(parts, _CPU):
            return None
        step = Step(cache)
        if step.why_not(len(tokens)) or self._why_not_cache(step):
            return None

        def replay() -> _Result | None:
            form = self._forms.get((call, settings(_CPU), step.prepare(_CPU)))
            if form is None or (recording := form.take()) is None:
                return None
            try:
                if recording.logits is None:
                    return None
                try:
                    recording.replay_tokens(tokens, step)
                except Exception as error:
                    raise _ReplayError from error
                step.advance()
                self._replays += 1
                return read(recording.logits)
            finally:
                form.idle.append(recording)

        try:
            return step.atomically(replay)
        except _ReplayError:
            return None

    def replay_ahead(self, args: Sequence[Any], unseen: bool) -> tuple[Any, Step] | None:
        """Right after a `stamp`: replay a call if all is ready, and leave its token uncounted.

        Args:
            unseen: nobody looks at the cache, so the step may also make room in it.

        Returns:
            The call's result, and its postponed step.
        """
        arguments = Arguments(args, {})
        step, first = Step(arguments.caches[0]), arguments.tensors[0]
        if arguments.why_not() or step.why_not(first.shape[0]) or self._why_not_cache(step):
            return None
        if not (unseen or step.leaves_no_trace()):
            return None
        form = self._forms.get(self._key(arguments, step))
        if form is None or (recording := form.take()) is None:
            return None
        try:
            # A new graph, or work for the host, would hold up the caller's token.
            if not getattr(step.binding(recording), "returns_at_once", False):
                return None
            result = recording.replay(arguments.tensors, step)
        finally:
            form.idle.append(recording)
        step.postpone()
        self.status, self._replays = _REPLAYED, self._replays + 1
        return result, step

    def call(
        self,
        run: Callable[..., Any],
        parts: Sequence[object],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        otherwise: Callable[[], Any] | None = None,
        step: Stepping | None = None,
    ) -> Any:
        """``run(*args, **kwargs)``, which must depend on nothing but `parts`.

        Args:
            otherwise: does the same, and is called instead if the fault lies with a part.
            step: for a cache that is not qmoe's, and not among the arguments.
        """
        arguments, plain = Arguments(args, kwargs), functools.partial(run, *args, **kwargs)
        if capturing():
            return self._plain(plain, "a CUDA graph is being captured")
        if not torch._C._len_torch_dispatch_stack():  # a tracer would take it for the step's
            self._check(parts)  # at any call, so that replaced weights are let go
        if not (step or arguments.caches):
            return self._plain(plain, "the call has no cache")
        step = step or Step(arguments.caches[0])
        if why := (
            arguments.why_not()
            or why_not_here(arguments.tensors[0].device)
            or step.why_not(arguments.tensors[0].shape[0])
            or self._why_not_cache(step)
        ):
            return step.atomically(functools.partial(self._plain, plain, why))
        if fault := self._why_not_model(parts):
            return step.atomically(lambda: self._plain(otherwise or plain, fault))
        try:
            return step.atomically(lambda: self._step(run, parts, arguments, step, plain))
        except _ReplayError as error:
            form, failure = error.args
        result = step.atomically(lambda: self._plain(plain, failure))
        form.idle.clear()  # the input was sound, so the fault is the recording's
        form.refuse(failure)
        return result

    def _plain(self, run: Callable[[], Any], why: str) -> Any:
        self.status = CaptureStatus("plain", why)
        return run()

    def _check(self, parts: Sequence[object]) -> str | None:
        """Start again if the model has changed: ever less often, if it keeps changing."""
        if self._watch is None or (change := self._watch.change(parts)) is None:
            return None
        self._waste = 0 if self._replays >= _WORTHWHILE else self._waste + 1
        self._pause = min(2**self._waste, _LONGEST_WAIT) if self._waste > 2 else 0
        self._replays, self._why_new = 0, f"{change} has changed"
        self.forget()
        return change

    def _why_not_cache(self, step: Stepping) -> str | None:
        return None if self.only_ours else step.why_not_ours()  # qmoe's code reads no additions

    def _why_not_model(self, parts: Sequence[object]) -> str | None:
        if self._pause:
            self._pause -= 1
            return f"the model keeps changing: {self._why_new}"
        watch = self._watch = self._watch or Watch(parts, self._trusted)
        if watch.hooked():
            return "a module has a forward hook"
        if self.only_ours and watch.foreign:
            return f"{watch.foreign} is not qmoe's own"
        return GRADIENTS if watch.wants_gradient() else None

    @staticmethod
    def _key(arguments: Arguments, step: Stepping) -> Hashable:
        """Prepare the step, and give its key in `_forms`."""
        device = arguments.tensors[0].device
        return arguments.form(), settings(device), step.prepare(device)

    def _step(
        self,
        run: Callable[..., Any],
        parts: Sequence[object],
        arguments: Arguments,
        step: Stepping,
        plain: Callable[[], Any],
    ) -> Any:
        forms, key = self._forms, self._key(arguments, step)
        form = forms[key] = forms.pop(key, _Form())  # the latest goes last
        if len(forms) > _MOST_FORMS:
            self._forms = dict(list(forms.items())[-_MOST_FORMS:])
        if (recording := form.take()) is None:
            if form.wait <= 0:
                return self._record(run, parts, arguments, step, form)
            form.wait -= 1
            return self._plain(plain, form.why)
        try:
            result = recording.replay(arguments.tensors, step)
            step.advance()
        except Exception as error:
            raise _ReplayError(form, f"a replay failed: {error}") from error
        finally:
            form.idle.append(recording)
        self.status, self._replays = _REPLAYED, self._replays + 1
        return result

    def _record(
        self,
        run: Callable[..., Any],
        parts: Sequence[object],
        arguments: Arguments,
        step: Stepping,
        form: _Form,
    ) -> Any:
        recording, watch = Recording(), self._watch
        try:
            result = recording.record(
                functools.partial(arguments.call, run), arguments.tensors, step
            )
        except Exception as error:
            if recording.refusal:  # it may have talked to others, and must not be run twice
                raise
            raise _ReplayError(form, f"it fails while it is recorded: {error}") from error
        if change := self._check(parts):
            self.status = CaptureStatus("plain", f"the step itself changes {change}")
        elif refusal := recording.refusal or self._why_not_cache(step):
            form.refuse(refusal)
            self.status = CaptureStatus("plain", refusal)
        elif watch is not None:
            watch.add_tensors(recording.externals)
            form.idle.append(recording)
            self.status = CaptureStatus("recorded", self._why_new)
            self._why_new = "it is the first recording of this shape"
        return result
