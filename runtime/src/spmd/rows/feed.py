"""Global batches from a stream of batches on each host.

Hosts agree on each step before any takes it, to learn whether one of them still has rows. Those
that have run out feed padding until all have, so none is left alone in a collective and no row is
dropped.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from spmd.arguments import whole_number, whole_number_or_none
from spmd.errors import ReadError
from spmd.loop.positions import COUNT, ELSEWHERE, OwnPosition, Trail
from spmd.loop.steps import RowMap, Step
from spmd.loop.training import TrainingLoop
from spmd.rows import checks
from spmd.rows.across import Ending, compared, from_all_islands
from spmd.rows.agreeing import AgreedAhead, Item
from spmd.rows.bookmarks import Bookmark
from spmd.rows.dividing import Division
from spmd.rows.host_columns import names_of
from spmd.rows.local_batch import Form, LocalBatch, from_batch
from spmd.rows.nesting import Key
from spmd.rows.placing import Backend, Placer, Specs
from spmd.rows.prefetch import DEFAULT_DEPTH, prefetched
from spmd.rows.recipe import WEIGHTS, fingerprinted, recipe_of
from spmd.rows.resuming import Reading
from spmd.rows.shares import Shares, rows_of
from spmd.rows.skipping import Skip, Skipped
from spmd.rows.streams import Stream
from spmd.wording import nearest_multiples

_log = logging.getLogger("spmd")

# The most that the default depth grows to, in batches and in a host's bytes.
_DEEPEST, _DEEPEST_BYTES = 64, 8 * 1024 * 1024
_AT_ITS_END = (
    "the feed from step %d has no batch, since its stream was at its end when it was saved. If it "
    "is meant as the next epoch, resume with the epoch of the saved step, or shuffle each anew"
)


class _Default(int):
    """A number that the caller did not choose. One that they did is never exceeded."""


DEFAULT_PREFETCH: int = _Default(DEFAULT_DEPTH)


def feed_batches(
    local_batches: Iterable[Any],
    backend: Backend,
    loop: TrainingLoop,
    *,
    batch_axes: str | Sequence[str] | None,
    specs: Specs,
    batch_size: int | None,
    start_step: int,
    prefetch: int,
    skip: Skip,
    on_host: Key | Sequence[Key],
    fingerprint: Any,
) -> Generator[Step, None, None]:
    start, skipped = whole_number("start_step", start_step, 0), Skipped(skip)
    batch_size = whole_number_or_none("batch_size", batch_size, 1)
    placement = checks.placement_settings(backend.mesh, batch_axes, specs)
    own = fingerprinted(fingerprint)
    settings = {"batch size": batch_size, "start_step": start, "skip": skipped.runs}
    backend.peers.agree("a feed", {**placement, **settings, **own})
    # All else about a stream may rightly differ between hosts, or after a restart.
    weights = backend.peers.settle(
        "a feed's mixture", recipe_of(local_batches).get(WEIGHTS), _first
    )
    # A copy, because a stream may refill its buffer while a transfer still reads it.
    to_batch = partial(from_batch, on_host=names_of(on_host), copy=True)
    reading = Reading(Stream(local_batches), to_batch, backend.peers.host)
    division = Division(Shares(backend.mesh, batch_axes, backend.peers.process), backend.extent)
    feed = _Feed(Trail(start), loop, backend, division, specs, batch_size)
    # Each shard's stream is its own, so a position in them means nothing with another count.
    order = {"data shards": feed.shards, **({WEIGHTS: weights} if weights else {}), **own}
    loop.announce(order, start)
    depth = whole_number("prefetch", prefetch, 0)

    def steps() -> Generator[Step, None, None]:
        with loop.stored.taken(start) as position:
            fed = feed.steps(
                reading, position, start, depth, may_deepen=isinstance(prefetch, _Default)
            )
            with closing(fed):
                yield from (step for step in fed if step.step not in skipped)

    checked = compared(steps(), order, backend.extent)
    return loop.hand_over(checked, order, backend.peers, feed.row_map, feed.trail)


class _Feed:
    """The loop keeps it after its pass, so it must not hold the stream, which may have workers."""

    def __init__(
        self,
        trail: Trail,
        loop: TrainingLoop,
        backend: Backend,
        division: Division,
        specs: Specs,
        batch_size: int | None,
    ) -> None:
        self._backend, self._shares, self._specs = backend, division.shares, specs
        self._peers = backend.peers.branch()
        self._division, self._data_shards = division, (shards := division.data_shards())
        self._shard, self.shards, self._blocks = shards.own, shards.total, shards.own_blocks
        self._block_size = 0 if batch_size is None else division.block_size(batch_size)
        self.trail, self._loop = trail, loop
        self._ending = Ending(self._peers, backend.extent)

    def steps(
        self,
        reading: Reading,
        position: dict[str, Any] | None,
        start: int,
        depth: int,
        *,
        may_deepen: bool,
    ) -> Generator[Step, None, None]:
        batches = self._read(reading.batches(*self._own(position)), start)
        first, error = _try_next(batches)
        post = {
            "form": checks.form_post(first),
            "rows": first.rows if first else 0,
            "has a position": reading.bookmark is not None,
            "warning": reading.warning,
        }
        form, largest, has_positions, warning = self._peers.settle(
            "a feed's first batch", post, _judge_first, error
        )
        if form is None and self._others_take(start):
            yield from self._only_padding(reading, start)
            return
        if form is None:
            if position and self._peers.leads:
                _log.warning(_AT_ITS_END, start)
            return
        self.trail.warning = warning if self._peers.leads else ""
        bookmark = reading.bookmark
        size = self._block_size = self._block_size or self._block_size_for(largest, batches)
        form = checks.form_to_use(first, form)
        placer = Placer(self._backend, self._shares, self._blocks, size, form, self._specs)
        later = itertools.chain(batches, itertools.repeat(None))
        marked = ((batch, reading.bookmark) for batch in later)
        endless = itertools.chain(iter([(first, bookmark)]), marked)
        del first
        placed = (
            self._place(*read, step, placer, size * len(self._blocks))
            for step, read in enumerate(endless, start)
        )
        fitting = min(_DEEPEST, _DEEPEST_BYTES // max(placer.batch_bytes, 1)) if may_deepen else 0
        with closing(self._agreed(placed, start, depth, max(depth, fitting))) as agreed:
            for step, (data, rows, bookmark) in enumerate(agreed, start):
                if has_positions:
                    self._note_position(step, bookmark)
                yield Step(step, data, placer.mask(rows))
        if self._others_take(step + 1):
            yield from self._padding(placer, step + 1, bookmark, has_positions=has_positions)
        self.trail.has_run_out = True

    def _note_position(self, step: int, bookmark: Bookmark | None) -> None:
        self.trail.add(OwnPosition(step, self._shard, bookmark, len(self._peers.members)))

    def _others_take(self, step: int) -> bool:
        if self._ending.must_ask:
            self._loop.before_asking_others(self.trail)
        return self._ending.others_take(step)

    def _padding(
        self, placer: Placer, first: int, bookmark: Bookmark | None, *, has_positions: bool
    ) -> Iterator[Step]:
        """For an island whose streams have ended, from a step that the others are known to take."""
        later = itertools.takewhile(self._others_take, itertools.count(first + 1))
        for step in itertools.chain([first], later):
            if has_positions:
                self._note_position(step, bookmark)
            yield Step(step, placer.data(None, step), placer.mask(0))

    def _only_padding(self, reading: Reading, start: int) -> Iterator[Step]:
        """After a resume, the batches that were read past still give the form."""
        own = reading.form and (reading.rows, reading.form.to_json())
        if (seen := self._peers.settle("the form of a feed", own, _first)) is None:
            raise ValueError(
                f"the streams of island {self._division.island} have no batch for step {start}, "
                "and so no shapes to pad in while other islands take that step; give every data "
                "shard at least one batch"
            )
        size = self._block_size = self._block_size or -(-seen[0] // len(self._blocks))
        form = reading.form or Form.from_json(seen[1])
        placer = Placer(self._backend, self._shares, self._blocks, size, form, self._specs)
        yield from self._padding(placer, start, reading.bookmark, has_positions=True)
        self.trail.has_run_out = True

    def row_map(self) -> RowMap:
        """A stream's only order is its own, so the rows of one data shard follow another's."""
        shard_of_row = np.empty(self._shares.count * self._block_size, np.int64)
        for shard, blocks in enumerate(self._data_shards.blocks, self._data_shards.first):
            shard_of_row[rows_of(blocks, self._block_size)] = shard
        own = rows_of(self._shares.owned, self._block_size)
        across = partial(from_all_islands, self._peers, self._backend.extent)
        is_alone = self._division.islands == 1
        return RowMap(self._peers, own, lambda _, r: shard_of_row[r], None if is_alone else across)

    def _own(self, position: dict[str, Any] | None) -> tuple[Bookmark | None, int]:
        """This host's bookmark, and how many batches its stream must leave out after that."""
        if position is None:
            return None, 0
        bookmarks = position["shards"]
        if (total := position.get(COUNT, len(bookmarks))) != self.shards:
            if self._peers.leads:
                message = "the saved positions are those of %d streams, so these %d are not moved"
                _log.warning(message, total, self.shards)
            return None, 0
        if (shard := str(self._shard)) in bookmarks:
            return Bookmark(*bookmarks[shard]) if bookmarks[shard] else None, 0
        given = max((Bookmark(*each).batches for each in bookmarks.values() if each), default=0)
        fed, saved = position[ELSEWHERE].get(shard, (0, None))
        # One from before the other streams began is of an earlier feed.
        if saved and 0 <= (behind := position["fed"] - fed) < given:
            return Bookmark(*saved), behind
        return None, given

    def _agreed(
        self, placed: Iterator[Item], start: int, depth: int, deepest: int
    ) -> Generator[Any, None, None]:
        """A host that may not read ahead cannot agree ahead, and then neither can the others."""
        aside = self._peers.aside()
        if aside is None or self._peers.any("a feed's prefetch", depth == 0):
            return self._agreed_one_by_one(placed, start, depth)
        return AgreedAhead(placed, aside, _judge_step, depth, deepest).values(start, _topic)

    def _agreed_one_by_one(
        self, placed: Iterator[Item], start: int, depth: int
    ) -> Generator[Any, None, None]:
        with closing(prefetched(placed, depth)) as ready:
            for step in itertools.count(start):
                item, error = _try_next(ready)
                value, post = item or (None, [0, {}])
                if not self._peers.settle(_topic(step), post, _judge_step, error):
                    return
                yield value

    def _read(self, batches: Iterator[LocalBatch], step: int) -> Iterator[LocalBatch]:
        try:
            for batch in batches:
                yield batch
                step += 1
        except Exception as error:
            raise ReadError(
                f"{self._peers.host} could not read its batch for step {step}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def _block_size_for(self, rows: int, rest: Iterator[LocalBatch]) -> int:
        blocks = len(self._blocks)
        # A first batch that is also every host's last is a short tail, not a chosen size.
        if rows % blocks and not self._division.may_pad and self._any_host_has_more(rest):
            raise ValueError(
                f"a host's batch of {rows} rows does not split over its {blocks} positions of "
                f"{' x '.join(self._shares.axes)}; use {nearest_multiples(rows, blocks)}, or give "
                "feed() a global batch_size to pad to"
            )
        return -(-rows // blocks)

    def _any_host_has_more(self, batches: Iterator[LocalBatch]) -> bool:
        second, error = _try_next(batches)
        return self._peers.any("a feed's second batch", second is not None, error)

    def _place(
        self,
        batch: LocalBatch | None,
        bookmark: Bookmark | None,
        step: int,
        placer: Placer,
        room: int,
    ) -> Item:
        rows = batch.rows if batch else 0
        if rows > room:
            raise ValueError(
                f"{self._peers.host} has {rows} rows for step {step}, but batches were fixed at "
                f"{room} a data shard; give feed() a batch_size of {rows * self.shards} or more"
            )
        checksums = {}
        if self._data_shards.is_shared:
            checksums[f"data shard {self._shard} at step {step}"] = batch and batch.checksum()
        return Item((placer.data(batch, step), rows, bookmark), [rows, checksums])


def _topic(step: int) -> str:
    return f"step {step} of a feed"


def _try_next(items: Iterator[Any]) -> tuple[Any, Exception | None]:
    """An error is held back until the other hosts have been told, or they would wait for ever."""
    try:
        return next(items, None), None
    except Exception as error:
        return None, error


def _first(posts: dict[str, Any]) -> Any:
    return next(filter(None, posts.values()), None)


def _judge_first(posts: dict[str, Any]) -> tuple[Any, int, bool, str]:
    form = checks.common_form({host: post["form"] for host, post in posts.items()})
    return (
        form,
        max(post["rows"] for post in posts.values()),
        any(post["has a position"] for post in posts.values()),
        max(post["warning"] for post in posts.values()),
    )


def _judge_step(posts: dict[str, Any]) -> bool:
    checks.require_equal_copies(
        {host: checksums for host, (_, checksums) in posts.items()},
        "choose and seed each host's stream by data_shard(), not by its process index",
    )
    return any(rows for rows, _ in posts.values())
