"""Reading in worker processes. A DataLoader runs them, and notices when one dies."""

from __future__ import annotations

import os
import signal
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from spmd.errors import ReadError
from spmd.rows.local_batch import LocalBatch
from spmd.rows.reader import Read, Reader
from spmd.rows.schedule import Plan
from spmd.rows.tensors import as_array, as_tensor


class WorkerReads:
    def __init__(self, reader: Reader, plans: Iterator[Plan], workers: int, start: int) -> None:
        self._host, self._step = reader.host, start
        # Workers' own random numbers: alike on hosts that hold the same rows, and not on others.
        seed = zlib.crc32(f"{reader.seed} {start} {reader.rows[0]}".encode())
        self._loader = DataLoader(
            _Batches(reader),
            batch_size=None,
            sampler=plans,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=_heed_only_the_parents_sigterm,
            generator=torch.Generator().manual_seed(seed),
        )
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Read]:
        return self

    def __next__(self) -> Read:
        try:
            if self._batches is None:
                self._batches = iter(self._loader)
            plan, nesting, tensors = next(self._batches)
        except ReadError:
            raise
        except (RuntimeError, OSError, EOFError) as error:
            raise ReadError(
                f"{self._host} could not get step {self._step} from its workers: {error}"
            ) from error
        self._step = plan.step + 1
        return plan, LocalBatch(nesting, [as_array(t) for t in tensors]) if tensors else None

    def close(self) -> None:
        self._batches = None  # A DataLoader's workers end when its iterator is freed.


class _Batches(Dataset[Any]):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __getitem__(self, plan: Plan) -> Any:
        nesting, leaves = self._reader.read(plan) or (None, [])
        # Tensors reach the parent through shared memory. Arrays would be pickled down a pipe.
        return plan, nesting, [as_tensor(leaf) for leaf in leaves]


def _unchanged(batch: Any) -> Any:
    return batch


def _heed_only_the_parents_sigterm(worker: int) -> None:
    """A launcher may signal every process. A worker's death would fail its parent in mid-save."""
    parent = os.getppid()

    def watch() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=watch, daemon=True).start()
