"""The collectives between the ranks, and what is said when one of them fails."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def as_bytes(rows: Tensor) -> Tensor:
    """``[T, n]`` as ``[T, n * itemsize]``. `contiguous` would leave any stride to a size of 1."""
    fits = rows.is_contiguous() and rows.stride(1) == 1
    return (rows if fits else rows.new_empty(rows.shape).copy_(rows)).view(torch.uint8)


class ParallelError(RuntimeError):
    """Another rank has died, hangs, has failed, or disagrees with this one."""


class Ranks:
    """The processes of a group, and the collectives between them.

    Steps get a group of their own, for the sake of its timeout, unless the user gives one.
    """

    def __init__(self, group: Any, timeout: float) -> None:
        self._group = self._steps = group
        self._timeout = "the group's timeout" if group else f"{timeout:g} s"
        self._lost = ""
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group: expected one that this process belongs to")
        on_card = "nccl" in dist.get_backend_config(group) and torch.cuda.is_available()
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_card else "cpu"
        if group is None:
            self.all_gather(None)  # a rank that is slow to start must not use up the timeout
            with self._communicating(self._timeout):
                self._steps = dist.new_group(timeout=timedelta(seconds=timeout))

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """For a run of collectives. A rank that drops out of one must never speak again, since the
        others would take its next message for the one that they are waiting for.
        """
        if self._lost:
            raise ParallelError(self._lost)
        try:
            yield
        except BaseException as error:
            self._lost = self._lost or (
                f"rank {self.rank} broke off a step with {type(error).__name__}; restart all ranks"
            )
            raise

    @contextlib.contextmanager
    def _communicating(self, timeout: str) -> Iterator[None]:
        with self.uninterrupted():
            try:
                yield
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                self._lost = (
                    f"rank {self.rank} lost touch with another, which has died, has left without "
                    f"join(), or did not answer within {timeout}; restart all ranks ({cause})"
                )
                raise ParallelError(self._lost) from error

    def all_gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with self._communicating("the group's timeout"):
            dist.all_gather_object(values, value, self._group)
        return values

    @contextlib.contextmanager
    def agreeing(self) -> Iterator[dict[str, object]]:
        """If the block fails on any rank, or they note different facts in it, all ranks raise."""
        facts: dict[str, object] = {}
        try:
            yield facts
        except ParallelError:
            raise  # all have heard
        except Exception as error:
            with contextlib.suppress(ParallelError):
                self.all_gather(f"{type(error).__name__}: {error}")
            raise
        _compare(self.all_gather(facts))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks. It may overwrite `tensor`."""
        total = tensor.to(self.device)
        with self._communicating(self._timeout):
            dist.all_reduce(total, group=self._steps)
        return total.to(tensor.device)

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Each rank's run of `rows` goes to it. They travel as bytes, which every backend takes."""
        data = rows.to(self.device)
        arrived = data.new_empty((sum(received), *data.shape[1:]))
        target, source = as_bytes(arrived), as_bytes(data)
        with self._communicating(self._timeout):
            dist.all_to_all_single(target, source, list(received), list(sent), self._steps)
        return arrived


def _compare(reports: Sequence[Mapping[str, object] | str]) -> None:
    facts = []
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise ParallelError(f"rank {rank} failed: {report}")
        facts.append(report)
    for rank, theirs in enumerate(facts):
        for name in (*facts[0], *theirs):
            if (first := facts[0].get(name, "none")) != (other := theirs.get(name, "none")):
                raise ParallelError(
                    f"the ranks disagree about {name}: rank 0 has {first}, rank {rank} has {other}"
                )
