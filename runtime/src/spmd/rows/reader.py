"""Reading one host's rows of a step. A Reader can be pickled, so a worker process can have it."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Optional, Protocol

import numpy as np
from numpy.typing import NDArray

from spmd.errors import ReadError
from spmd.rows.local_batch import LocalBatch, concatenate
from spmd.rows.permutation import example_seeds
from spmd.rows.schedule import Plan
from spmd.rows.source import BadExample, Source

Read = tuple[Plan, Optional[LocalBatch]]


class Reads(Protocol):
    """Not a generator, because it may be closed while a prefetch thread is stuck inside it."""

    def __iter__(self) -> Iterator[Read]: ...

    def __next__(self) -> Read: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Reader:
    source: Source
    rows: NDArray[np.int64]
    seed: int
    host: str

    def read(self, plan: Plan) -> LocalBatch | None:
        """None if this host's rows are all padding."""
        return self._read_part(plan, 0, len(plan.examples)) if len(plan.examples) else None

    def read_in_parts(self, plan: Plan, pool: Executor, parts: int) -> LocalBatch | None:
        count = len(plan.examples)
        if min(parts, count) <= 1:
            return self.read(plan)
        edges = np.linspace(0, count, min(parts, count) + 1).astype(int).tolist()
        reads = [pool.submit(self._read_part, plan, *ends) for ends in zip(edges, edges[1:])]
        return concatenate([read.result() for read in reads], f"step {plan.step} of {self.host}")

    def _read_part(self, plan: Plan, first: int, stop: int) -> LocalBatch:
        examples = plan.examples[first:stop]
        seeds = example_seeds(examples, self.seed, plan.epoch) if self.source.needs_seeds else ()
        try:
            return self.source.read(examples, seeds)
        except BadExample as bad:
            place, cause = bad.place or 0, bad.__cause__
            what = f"example {examples[place]}, for row {self.rows[first + place]}"
            if bad.place is None:
                what = f"the {len(examples)} examples that begin with {what}"
            raise ReadError(
                f"{self.host} could not read {what} of step {plan.step}: "
                f"{type(cause).__name__}: {cause}"
            ) from cause


class ThreadReads:
    """Reads each batch when it is asked for, on `threads` threads."""

    def __init__(self, reader: Reader, plans: Iterator[Plan], threads: int) -> None:
        self._reader, self._plans, self._threads = reader, plans, threads
        self._pool = ThreadPoolExecutor(threads, "spmd-reader")

    def __iter__(self) -> Iterator[Read]:
        return self

    def __next__(self) -> Read:
        plan = next(self._plans)
        return plan, self._reader.read_in_parts(plan, self._pool, self._threads)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
