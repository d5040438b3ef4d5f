"""Global batches from a dataset that every host can index."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from spmd import steps
from spmd.errors import ReadError
from spmd.rows import checks
from spmd.rows.local_batch import Form, LocalBatch, concatenate
from spmd.rows.permutation import example_seeds
from spmd.rows.placing import Backend, Placer, Specs
from spmd.rows.prefetch import DEFAULT_DEPTH, prefetched
from spmd.rows.schedule import Plan, Schedule, whole_number
from spmd.rows.shares import Shares, rows_of
from spmd.rows.source import BadExample, Source, Transform
from spmd.steps import Step


class BaseLoader:
    """A framework's Loader supplies the backend, and documents the arguments."""

    def __init__(
        self,
        dataset: Any,
        backend: Backend,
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
    ) -> None:
        self._source = Source(dataset, transform)
        order = {
            "dataset length": self._source.length,
            "batch size": whole_number("batch_size", batch_size, 1),
            "shuffle": bool(shuffle),
            "seed": whole_number("seed", seed, 0),
            "remainder": remainder,
        }
        self._start = whole_number("start_step", start_step, 0)
        epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        placement = checks.placement_settings(backend.mesh, batch_axes, specs)
        backend.gang.agree(
            "a Loader", {**order, **placement, "epochs": epochs, "start_step": self._start}
        )
        self._gang = backend.gang.branch()
        self._backend, self._specs, self._order = backend, specs, order
        self._schedule = Schedule(
            self._source.length, int(batch_size), bool(shuffle), int(seed), remainder
        )
        self._stop = None if epochs is None else epochs * self.steps_per_epoch
        self._shares = Shares(backend.mesh, batch_axes, backend.gang.process)
        self._block_size = self._shares.block_size(self._schedule.batch_size)
        self._rows = rows_of(self._shares.held, self._block_size)
        self._seeded = transform is not None
        if prefetch is None:
            prefetch = 0 if self._source.is_instant(len(self._rows)) else DEFAULT_DEPTH
        self._prefetch = whole_number("prefetch", prefetch, 0)
        self._readers = whole_number("readers", readers, 1)
        steps.announce(order, self._start)

    @property
    def steps_per_epoch(self) -> int:
        return self._schedule.steps_per_epoch

    def __len__(self) -> int:
        """How many steps a loop over this Loader takes."""
        if self._stop is None:
            raise TypeError("a Loader with epochs=None has no end; see steps_per_epoch")
        return max(self._stop - self._start, 0)

    def __iter__(self) -> Generator[Step, None, None]:
        return steps.hand_over(self._steps(), self._order, self._gang)

    def _steps(self) -> Generator[Step, None, None]:
        plans = self._schedule.plans(self._rows, self._start, self._stop)
        plan = next(plans, None)
        if plan is None:
            return
        pool = ThreadPoolExecutor(self._readers, "spmd-reader")
        try:
            batch, form = self._read_first(plan, pool)
            shares = self._shares
            placer = Placer(self._backend, shares, shares.held, self._block_size, form, self._specs)
            placed = self._placed(plan, batch, plans, placer, pool)
            del batch
            with closing(prefetched(placed, self._prefetch)) as ready:
                for plan, data in ready:
                    yield Step(plan.step, data, placer.mask(len(plan.examples)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _placed(
        self,
        first: Plan,
        batch: LocalBatch | None,
        rest: Iterator[Plan],
        placer: Placer,
        pool: Executor,
    ) -> Iterator[tuple[Plan, Any]]:
        yield first, placer.data(batch, first.step)
        del batch
        for plan in rest:
            yield plan, placer.data(self._read(plan, pool), plan.step)

    def _read_first(self, plan: Plan, pool: Executor) -> tuple[LocalBatch | None, Form]:
        """Hosts compare their first batch. One that holds only padding learns the form from it."""
        batch, failure = None, None
        try:
            batch = self._read(plan, pool)
        except Exception as error:
            failure = error
        post = {"form": checks.form_post(batch), "checksums": self._checksums(batch, plan.step)}
        agreed = self._gang.settle("a Loader's first batch", post, _judge_first, failure)
        return batch, checks.form_to_use(batch, agreed)

    def _checksums(self, batch: LocalBatch | None, step: int) -> dict[str, int]:
        size, checksums = self._block_size, {}
        for i, block in enumerate(self._shares.held):
            if batch and block in self._shares.shared and i * size < batch.rows:
                rows = f"rows {block * size} to {(block + 1) * size - 1} of step {step}"
                checksums[rows] = batch.checksum(slice(i * size, (i + 1) * size))
        return checksums

    def _read(self, plan: Plan, pool: Executor) -> LocalBatch | None:
        count = len(plan.examples)
        if count == 0:
            return None
        if self._readers == 1:
            return self._read_part(plan, 0, count)
        edges = np.linspace(0, count, min(self._readers, count) + 1).astype(int).tolist()
        parts = [pool.submit(self._read_part, plan, *ends) for ends in zip(edges, edges[1:])]
        whose = f"step {plan.step} of {self._gang.host}"
        return concatenate([part.result() for part in parts], whose)

    def _read_part(self, plan: Plan, first: int, stop: int) -> LocalBatch:
        examples = plan.examples[first:stop]
        seeds = example_seeds(examples, self._schedule.seed, plan.epoch) if self._seeded else ()
        try:
            return self._source.read(examples, seeds)
        except BadExample as bad:
            place, cause = bad.place or 0, bad.__cause__
            what = f"example {examples[place]}, for row {self._rows[first + place]}"
            if bad.place is None:
                what = f"the {len(examples)} examples that begin with {what}"
            raise ReadError(
                f"{self._gang.host} could not read {what} of step {plan.step}: "
                f"{type(cause).__name__}: {cause}"
            ) from cause


def _judge_first(posts: dict[str, Any]) -> Any:
    form = checks.common_form({host: post["form"] for host, post in posts.items()})
    checks.require_equal_copies(
        {host: post["checksums"] for host, post in posts.items()},
        "give every host the same dataset, and draw random numbers only from the seed that "
        "transform(example, seed) is given",
    )
    return form
