"""Global batches without a model, on processes that are simulated by threads."""

import itertools
import json
import threading
from collections import Counter
from contextlib import closing
from dataclasses import dataclass

import torch

from trainer import Task, tree
from trainer.data.batches import Batches
from trainer.data.opening import open_data
from trainer.data.stream import Shards, Stream
from trainer.data.units import Pass
from trainer.parallel.ranks import Ranks

CPU = torch.device("cpu")


class Simulated(Ranks):
    """They take turns, and change over only where they communicate, so the global generators are never shared."""

    def __init__(self, rank, size, barrier=None, turn=None, board=None):
        self.rank, self.size, self.is_main = rank, size, rank == 0
        self._barrier, self._turn, self._board = barrier, turn, board

    def gather(self, value):
        if self.size == 1:
            return [value]
        self._board[self.rank] = json.dumps(value)
        self._turn.release()
        try:
            self._barrier.wait()
            values = [json.loads(part) for part in self._board]
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return values

    def _from_main(self, value):
        return self.gather(value)[0]

    def sum(self, *values):
        return [sum(column) for column in zip(*self.gather(values), strict=True)]


def on_each(processes, work):
    if processes == 1:
        return [work(Simulated(0, 1))]
    barrier, turn, board = threading.Barrier(processes, timeout=120), threading.Lock(), [None] * processes

    results, errors = [None] * processes, []

    def as_rank(rank):
        with turn:
            try:
                results[rank] = work(Simulated(rank, processes, barrier, turn, board))
            except BaseException as error:
                errors.append(error)
                barrier.abort()

    # Not a pool's threads: a worker that is forked from one fails when it exits.
    threads = [threading.Thread(target=as_rank, args=(rank,)) for rank in range(processes)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results


def task_of(data, **options):
    return Task(model=torch.nn.Identity(), train_data=data, loss=None, **{"collate": list} | options)


def through_a_checkpoint(state):
    tensors = {}
    return tree.decode(json.loads(json.dumps(tree.encode(state, "data", tensors))), tensors.__getitem__)


def take(data, steps, config, processes=1, state=None, **options):
    """The global batches, put together from each process's share, and the state after them.

    `data` may be a function, which each process calls.
    """

    def share(ranks):
        task = task_of(data() if callable(data) else data, **options)
        with closing(Batches(task, open_data(task)[0], config, ranks, CPU)) as batches:
            if state:
                batches.load_state_dict(through_a_checkpoint(state))
            rows = [[row for _, batch in next(batches)[0] for row in batch] for _ in range(steps)]
            return rows, batches.state_dict()

    shares, states = zip(*on_each(processes, share), strict=True)
    return [flat(step) for step in zip(*shares, strict=True)], through_a_checkpoint(states[0])


def flat(batches):
    return list(itertools.chain(*batches))


def assert_epochs(batches, rows):
    """After every batch, whole epochs of these rows have been seen, and a part of the next."""
    seen, epoch = Counter(), Counter(rows)
    for batch in batches:
        seen.update(batch)
        whole = seen.total() // len(rows)
        assert seen.keys() <= epoch.keys()
        assert all(whole * times <= seen[row] <= (whole + 1) * times for row, times in epoch.items())


@dataclass
class Shard:
    items: range
    read: int = 0
    runs_own_code = False

    def open(self, state, epoch, tally):
        at = state or 0

        def rows():
            nonlocal at
            for item in self.items[at:]:
                at, self.read = at + 1, self.read + 1
                yield item

        return Pass(tally.sound(rows()), lambda: at)


def stream_of(*sizes):
    ends = list(itertools.accumulate(sizes))
    shards = [Shard(range(end - size, end)) for size, end in zip(sizes, ends, strict=True)]
    return Stream(Shards(shards, Shard(range(ends[-1]))))
