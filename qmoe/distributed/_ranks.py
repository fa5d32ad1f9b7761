"""The collectives between the ranks, and what is said when one of them fails."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class ParallelError(RuntimeError):
    """Another rank has died, hangs, has failed, or disagrees with this one."""


class Ranks:
    """Loading meets on the user's group. Steps have their own, for the sake of its timeout."""

    def __init__(self, group: Any, timeout: float) -> None:
        self._group, self._timeout, self._lost = group, timeout, ""
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group: expected one that this process belongs to")
        backend = str(dist.get_backend(group))
        on_card = "nccl" in backend and torch.cuda.is_available()
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_card else "cpu"
        self.gather(None)  # a rank that is slow to start must not use up the timeout
        with self._talking():
            self._steps = dist.new_group(
                None if group is None else dist.get_process_group_ranks(group),
                timedelta(seconds=timeout),
                backend,
                use_local_synchronization=group is not None,
            )

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """After a collective has failed, the ranks no longer know which one is next."""
        if self._lost:
            raise ParallelError(self._lost)
        try:
            yield
        except RuntimeError as error:
            self._lost = (
                f"rank {self.rank} lost touch with another: it has died, or did not answer in "
                f"time ({self._timeout:g} s for a step); restart all ranks"
            )
            raise ParallelError(self._lost) from error

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with self._talking():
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
                self.gather(f"{type(error).__name__}: {error}")
            raise
        _compare(self.gather(facts))

    def add_up(self, tensor: Tensor) -> Tensor:
        """It may use up `tensor`."""
        total = tensor.to(self.device)
        with self._talking():
            dist.all_reduce(total, group=self._steps)
        return total.to(tensor.device)

    def trade(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Each rank's run of `rows` goes to it. They travel as bytes, which every backend takes."""
        data = rows.to(self.device).contiguous()
        arrived = data.new_empty((sum(received), *data.shape[1:]))
        target, source = arrived.view(torch.uint8), data.view(torch.uint8)
        with self._talking():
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
