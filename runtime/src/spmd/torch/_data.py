"""The core's feeding, with sharded XLA tensors as the global arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from numpy.typing import NDArray

from spmd.arguments import whole_number
from spmd.islands.current import stages_for
from spmd.islands.membership import Membership
from spmd.layout.axes import requested_axes
from spmd.loop.current import current_loop
from spmd.loop.steps import Step
from spmd.rows.dividing import Division, Extent
from spmd.rows.feed import DEFAULT_PREFETCH, feed_batches
from spmd.rows.gathering import gather_results
from spmd.rows.loader import BaseLoader
from spmd.rows.nesting import Key, Path
from spmd.rows.placing import Assemble, Indices, Spec, Specs
from spmd.rows.reader import Reader, Reads
from spmd.rows.schedule import Plan
from spmd.rows.shares import Shares
from spmd.rows.skipping import Skip
from spmd.rows.source import Collate, Transform
from spmd.rows.tensors import as_array, as_tensor
from spmd.torch import _internals
from spmd.torch._mesh import map_of
from spmd.torch._start import joined
from spmd.torch._workers import WorkerReads


class Loader(BaseLoader):
    """Yields `(step, data, mask)` as global tensors. Each host reads only its devices' rows.

    The batch at a step is the same on any mesh and any number of hosts, and the same as JAX's.
    Every process must make the Loader, and loop over it. Like `MpDeviceLoader`, it calls
    `torch_xla.sync()` between steps.

    Args:
      dataset: anything with `__len__` and `__getitem__`, or a dict of tensors or arrays.
      batch_size: rows in the global batch. With islands, each gets its part of them, unless they
        are the stages of a Pipeline.
      batch_axes: the mesh axes that split the rows; by default the first.
      specs: a partition spec (a tuple), or dicts and lists of them, to split other dimensions too.
      epochs: None goes on for ever. With `shuffle`, each epoch has an order of its own.
      remainder: "pad" fills an epoch's last batch with zeros, where `mask` is false; or "drop".
      start_step: the first step to yield. Steps count from 0, across epochs.
      transform: called as `transform(example, seed)`, with a seed for that example and epoch.
      collate_fn: makes one row of each of this host's examples, in the same shape at every step.
      num_workers: processes that read batches ahead, as in a `DataLoader`.
      prefetch: batches to read and transfer ahead, on a thread. 0 reads in the caller's thread.
        By default 2, or 0 for small batches of arrays in memory, where a thread would only cost.
      readers: threads that share each batch's reading. Above 1, the dataset must be thread-safe.
      skip: steps, or ranges of steps, to leave out. The others keep their numbers and batches.
      on_host: keys of columns that stay on the host, as text does by itself. Each is an array of
        objects, with None in the rows that this host has not read.
      fingerprint: text, numbers, or lists and dicts of them. A resume with another is refused.
    """

    def __init__(
        self,
        dataset: Any,
        mesh: xs.Mesh,
        batch_size: int,
        *,
        batch_axes: str | Sequence[str] | None = None,
        specs: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        epochs: int | None = 1,
        remainder: str = "pad",
        start_step: int = 0,
        transform: Transform | None = None,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        prefetch: int | None = None,
        readers: int = 1,
        skip: Skip = (),
        on_host: Key | Sequence[Key] = (),
        fingerprint: Any = None,
    ) -> None:
        self._workers = whole_number("num_workers", num_workers, 0)
        if self._workers and readers != 1:
            raise ValueError(f"num_workers is {num_workers} and readers is {readers}; set only one")
        if isinstance(dataset, (torch.utils.data.IterableDataset, torch.utils.data.DataLoader)):
            raise TypeError(
                f"a Loader needs a dataset that it can index, and {type(dataset).__name__} is a "
                "stream; use data_shard() and feed()"
            )
        super().__init__(
            dataset,
            MeshBackend(mesh),
            current_loop(),
            batch_size=batch_size,
            batch_axes=batch_axes,
            specs=specs_by_path(specs),
            shuffle=shuffle,
            seed=seed,
            epochs=epochs,
            remainder=remainder,
            start_step=start_step,
            transform=transform,
            collate=collate_fn,
            prefetch=prefetch,
            readers=readers,
            skip=skip,
            on_host=on_host,
            fingerprint=fingerprint,
        )

    def __iter__(self) -> Generator[Step, None, None]:
        return _synced(super().__iter__())

    def _read(self, reader: Reader, plans: Iterator[Plan]) -> Reads:
        if self._workers:
            return WorkerReads(reader, plans, self._workers, self._start)
        return super()._read(reader, plans)


def data_shard(mesh: xs.Mesh, batch_axes: str | Sequence[str] | None = None) -> tuple[int, int]:
    """`(index, count)`: which part of the data this host must give to `feed`.

    Hosts whose devices hold the same rows get the same index, and must read the same data. The
    count is over all islands, and is the same at every size of an elastic job.
    """
    shares = Shares(map_of(mesh), batch_axes, joined().process)
    shards = Division(shares, _extent()).data_shards()
    return shards.own, shards.total


def feed(
    local_batches: Iterable[Any],
    mesh: xs.Mesh,
    batch_axes: str | Sequence[str] | None = None,
    *,
    specs: Any = None,
    batch_size: int | None = None,
    start_step: int = 0,
    prefetch: int = DEFAULT_PREFETCH,
    skip: Skip = (),
    on_host: Key | Sequence[Key] = (),
    fingerprint: Any = None,
) -> Generator[Step, None, None]:
    """Turn each host's `DataLoader` over its `data_shard` into `(step, data, mask)`.

    It ends when every host has run out. Short and missing batches are padded to the size of the
    largest first batch, or to a data shard's part of the global `batch_size`. Unless `prefetch`
    is given, small batches are read up to 64 ahead once steps have had to wait for other hosts.

    `start_step` numbers the first batch. If it is the step from a Checkpointer's `restore`, a
    stream that offers its position goes on after the last batch that was trained on. The script
    must move any other. `skip`, `on_host` and `fingerprint` are as for a Loader.
    """
    steps = feed_batches(
        local_batches,
        MeshBackend(mesh),
        current_loop(),
        batch_axes=batch_axes,
        specs=specs_by_path(specs),
        batch_size=batch_size,
        start_step=start_step,
        prefetch=prefetch,
        skip=skip,
        on_host=on_host,
        fingerprint=fingerprint,
    )
    return _synced(steps)


def _synced(steps: Generator[Step, None, None]) -> Generator[Step, None, None]:
    """A loop that never syncs traces all its steps into one graph, until memory runs out."""
    with closing(steps):
        # Each sync moves the random seed on, so a resumed loop needs one before its first step too.
        torch_xla.sync()
        for step in steps:
            yield step
            torch_xla.sync()


def gather(function: Callable[[Any], Any], steps: Iterable[Step]) -> Any:
    """What `function(data)` gives for each example of a Loader or a feed, on every host.

    It must return a value for each row: global arrays, a host's columns, lists, or a nest of them.
    The result is that nest of NumPy arrays, in the dataset's order and without the padding.
    """
    return gather_results(function, steps, current_loop(), _fetched)


def _fetched(values: list[Any]) -> list[Any]:
    torch_xla.sync()  # Or each result would be a program of its own.
    return [as_array(value.cpu()) if torch.is_tensor(value) else value for value in values]


def _extent() -> Extent:
    """Each stage of a Pipeline reads as if it were the whole job."""
    extent = Extent.of(os.environ, {a.name: a.size for a in requested_axes(None, os.environ)})
    is_a_stage = stages_for("a Loader, feed() or data_shard()")
    return extent._replace(membership=Membership()) if is_a_stage else extent


class MeshBackend:
    def __init__(self, mesh: xs.Mesh) -> None:
        self._xla_mesh = mesh
        self.mesh, self.extent = map_of(mesh), _extent()
        self.peers = joined().peers()

    def op_sharding(self, dimensions: int, spec: Spec) -> Any:
        # torch_xla wants an entry for every dimension, and an empty spec for no split at all.
        entries = [axes[0] if len(axes) == 1 else axes or None for axes in spec]
        entries += [None] * (dimensions - len(spec))
        is_split = any(self.mesh.parts(axes) > 1 for axes in spec)
        return self._xla_mesh.get_op_sharding(tuple(entries) if is_split else ())

    def sharding(self, name: str, shape: tuple[int, ...], spec: Spec) -> tuple[Indices, Assemble]:
        sharding = self.op_sharding(len(shape), spec)

        def assemble(tiles: list[NDArray[Any]]) -> Any:
            return _internals.global_tensor([as_tensor(tile) for tile in tiles], sharding, shape)

        devices = _internals.local_device_ids()
        return [self.mesh.tile_of(device, shape, spec) for device in devices], assemble

    def is_intact(self, array: torch.Tensor) -> bool:
        return not array.is_inference() and array._version == 0


def specs_by_path(specs: Any, path: Path = ()) -> Specs:
    if specs is None:
        return {}
    if isinstance(specs, tuple):
        return {path: specs}
    if not isinstance(specs, (Mapping, list)):
        raise TypeError(
            f"specs holds {specs!r}; use a tuple like ('data', 'sequence'), or a nest of them"
        )
    entries = specs.items() if isinstance(specs, Mapping) else enumerate(specs)
    return {
        p: spec for key, inner in entries for p, spec in specs_by_path(inner, (*path, key)).items()
    }
