"""Global batches from a dataset that every host can index."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmd.arguments import whole_number, whole_number_or_none
from spmd.loop.steps import RowMap, Step
from spmd.loop.training import TrainingLoop
from spmd.rows import checks
from spmd.rows.host_columns import names_of
from spmd.rows.local_batch import Form, LocalBatch
from spmd.rows.nesting import Key
from spmd.rows.placing import Backend, Placer, Specs
from spmd.rows.prefetch import DEFAULT_DEPTH, prefetched
from spmd.rows.reader import Read, Reader, Reads, ThreadReads
from spmd.rows.recipe import fingerprinted, recipe_of
from spmd.rows.schedule import Plan, Schedule
from spmd.rows.shares import Shares, rows_of
from spmd.rows.skipping import Skip, Skipped
from spmd.rows.source import Collate, Source, Transform


class BaseLoader:
    """A framework's Loader supplies the backend, and documents the arguments."""

    def __init__(
        self,
        dataset: Any,
        backend: Backend,
        loop: TrainingLoop,
        *,
        batch_size: int,
        batch_axes: str | Sequence[str] | None,
        specs: Specs,
        shuffle: bool,
        seed: int,
        epochs: int | None,
        remainder: str,
        start_step: int,
        transform: Transform | None,
        prefetch: int | None,
        readers: int,
        skip: Skip,
        on_host: Key | Sequence[Key],
        fingerprint: Any,
        collate: Collate | None = None,
    ) -> None:
        self._source = Source(dataset, transform, collate, names_of(on_host))
        order = {
            "dataset length": self._source.length,
            "batch size": whole_number("batch_size", batch_size, 1),
            "shuffle": bool(shuffle),
            "seed": whole_number("seed", seed, 0),
            "remainder": remainder,
            **recipe_of(dataset),
            **fingerprinted(fingerprint),
        }
        self._skipped = Skipped(skip)
        self._start = whole_number("start_step", start_step, 0)
        epochs = whole_number_or_none("epochs", epochs, 1)
        placement = checks.placement_settings(backend.mesh, batch_axes, specs)
        steps = {"epochs": epochs, "start_step": self._start, "skip": self._skipped.runs}
        backend.peers.agree("a Loader", {**order, **placement, **steps})
        self._peers = backend.peers.branch()
        self._backend, self._loop, self._specs, self._order = backend, loop, specs, order
        self._schedule = Schedule(
            self._source.length, int(batch_size), bool(shuffle), int(seed), remainder
        )
        self._stop = None if epochs is None else epochs * self.steps_per_epoch
        self._shares = Shares(backend.mesh, batch_axes, backend.peers.process)
        self._block_size = self._shares.block_size(self._schedule.batch_size)
        self._rows = rows_of(self._shares.held, self._block_size)
        self._reader = Reader(self._source, self._rows, int(seed), self._peers.host)
        if prefetch is None:
            prefetch = 0 if self._source.is_instant(len(self._rows)) else DEFAULT_DEPTH
        self._prefetch = whole_number("prefetch", prefetch, 0)
        self._readers = whole_number("readers", readers, 1)
        self._runs = list(self._skipped.others(self._start, self._stop))
        self._is_spent = not self._runs
        if not self._is_spent:
            loop.announce(order, self._start)

    @property
    def steps_per_epoch(self) -> int:
        return self._schedule.steps_per_epoch

    def __len__(self) -> int:
        """How many steps a loop over this Loader takes."""
        if self._stop is None:
            raise TypeError("a Loader with epochs=None has no end; see steps_per_epoch")
        return sum((stop or 0) - start for start, stop in self._runs)

    def examples_at(self, step: int) -> list[int]:
        """The dataset's index for each real row of that step's batch. It reads nothing."""
        step = whole_number("step", step, 0)
        if self._stop is not None and step >= self._stop:
            raise ValueError(f"step is {step}, but this Loader's last is {self._stop - 1}")
        return list(self._schedule.examples(step, np.arange(self._schedule.batch_size)).tolist())

    def __iter__(self) -> Generator[Step, None, None]:
        if self._is_spent:
            # Its data was cut short, or it ended before the save, beside Loaders that exist by now.
            self._loop.announce(self._order, self._start)
        rows = RowMap(self._peers, rows_of(self._shares.owned, self._block_size), self._ranks)
        return self._loop.hand_over(self._steps(), self._order, self._peers, lambda: rows)

    def _ranks(self, step: int, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        epoch = step // self.steps_per_epoch
        return self._schedule.examples(step, rows) + epoch * self._schedule.length

    def _steps(self) -> Generator[Step, None, None]:
        if self._is_spent:
            return
        plans = (plan for run in self._runs for plan in self._schedule.plans(self._rows, *run))
        with closing(self._read(self._reader, plans)) as reads:
            first, form = self._read_first(reads)
            shares = self._shares
            placer = Placer(self._backend, shares, shares.held, self._block_size, form, self._specs)
            placed = (
                (plan, placer.data(batch, plan.step))
                for plan, batch in itertools.chain(iter([first]), reads)
            )
            del first
            with closing(prefetched(placed, self._prefetch)) as ready:
                for plan, data in ready:
                    yield Step(plan.step, data, placer.mask(len(plan.examples)))

    def _read(self, reader: Reader, plans: Iterator[Plan]) -> Reads:
        """Each plan with its rows, in order. A framework may have other ways to read them."""
        return ThreadReads(reader, plans, self._readers)

    def _read_first(self, reads: Reads) -> tuple[Read, Form]:
        """Hosts compare their first batch. One that holds only padding learns the form from it."""
        batch, raised = None, None
        try:
            plan, batch = next(reads)
        except Exception as error:
            raised = error
        first = self._runs[0][0]
        post = {"form": checks.form_post(batch), "checksums": self._checksums(batch, first)}
        agreed = self._peers.settle("a Loader's first batch", post, _judge_first, raised)
        return (plan, batch), checks.form_to_use(batch, agreed)

    def _checksums(self, batch: LocalBatch | None, step: int) -> dict[str, int]:
        size, checksums = self._block_size, {}
        for i, block in enumerate(self._shares.held):
            if batch and block in self._shares.shared and i * size < batch.rows:
                rows = f"rows {block * size} to {(block + 1) * size - 1} of step {step}"
                checksums[rows] = batch.checksum(slice(i * size, (i + 1) * size))
        return checksums


def _judge_first(posts: dict[str, Any]) -> Any:
    form = checks.common_form({host: post["form"] for host, post in posts.items()})
    checks.require_equal_copies(
        {host: post["checksums"] for host, post in posts.items()},
        "give every host the same dataset, and draw random numbers only from the seed that "
        "transform(example, seed) is given",
    )
    return form
