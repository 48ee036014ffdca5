"""Real gloo processes that stay up, so that many cases pay for one start."""

import multiprocessing.connection
import os
import sys
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = 120  # seconds until silence counts as a hang


class Ranks:
    def __init__(self, size, folders):
        self.size = size
        self.folders = folders
        self.workers = []

    def run(self, function, *args):
        """Call `function(*args)` on every rank and return the results."""
        if not self.workers:
            self.start()
        try:
            for _, pipe in self.workers:
                pipe.send((function, args))
            return self.collect()
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise

    def collect(self):
        pipes = [pipe for _, pipe in self.workers]
        results = {}
        deadline = time.monotonic() + PATIENCE
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                results[pipe], failure = pipe.recv()
                assert failure is None, f"on rank {pipes.index(pipe)}:\n{failure}"
        return [results[pipe] for pipe in pipes]

    def start(self):
        context = multiprocessing.get_context("spawn")
        store = (self.folders.mktemp("ranks") / "store").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, self.size, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def stop(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers = []


def serve(rank, size, store, pipe):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=PATIENCE), world_size=size, rank=rank)
    while True:
        function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((function(*args), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
