"""Processes on loopback that stay up between tests, since starting one takes seconds."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = 90  # seconds; a hang fails the test and not the whole run


def work(rank, size, store, pipe):
    if os.path.exists("/sys/class/net/lo"):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=PATIENCE), world_size=size, rank=rank
    )
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((True, function(rank, *arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class World:
    def __init__(self, size, folder):
        context, self.size, self.pipes, self.processes = (
            multiprocessing.get_context("spawn"),
            size,
            [],
            [],
        )
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=work, args=(rank, size, folder / "store", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, function, *arguments, silent=()):
        """``function(rank, *arguments)`` on all; the results of those that are not `silent`."""
        for pipe in self.pipes:
            pipe.send((function, arguments))
        pipes = [pipe for rank, pipe in enumerate(self.pipes) if rank not in silent]
        answers = [
            pipe.recv() if pipe.poll(PATIENCE) else (False, "a rank hangs") for pipe in pipes
        ]
        assert all(fine for fine, _ in answers), "\n".join(
            text for fine, text in answers if not fine
        )
        return [result for _, result in answers]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
