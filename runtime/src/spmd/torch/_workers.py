"""Reading in worker processes. A DataLoader runs them, and notices when one dies."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import zlib
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from spmd.errors import ReadError
from spmd.rows.host_columns import is_on_host
from spmd.rows.local_batch import LocalBatch
from spmd.rows.reader import Read, Reader
from spmd.rows.schedule import Plan
from spmd.rows.tensors import as_array, as_tensor

_DYING_SECONDS = 5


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
        self._workers: set[BaseProcess] = set()

    def __iter__(self) -> Iterator[Read]:
        return self

    def __next__(self) -> Read:
        try:
            plan, nesting, tensors = self._fetch()
        except ReadError:
            raise
        except (RuntimeError, OSError, EOFError) as error:
            raise ReadError(
                f"{self._host} could not get step {self._step} from its workers: {error}"
            ) from error
        self._step = plan.step + 1
        return plan, LocalBatch(nesting, [as_array(t) for t in tensors]) if tensors else None

    def _fetch(self) -> Any:
        if self._batches is None:
            others = multiprocessing.active_children()
            with _sigterm_blocked_from_birth():
                self._batches = iter(self._loader)
            self._workers = set(multiprocessing.active_children()).difference(others)
        try:
            return next(self._batches)
        except (OSError, EOFError) as error:
            # A dying worker's sockets close before a DataLoader can see that it is dead.
            if dead := _first_to_die(self._workers):
                raise RuntimeError(
                    f"DataLoader worker (pid {dead.pid}) ended with exit code {dead.exitcode}"
                ) from error
            raise

    def close(self) -> None:
        self._batches = None  # A DataLoader's workers end when its iterator is freed.
        self._workers = set()


class _Batches(Dataset[Any]):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __getitem__(self, plan: Plan) -> Any:
        nesting, leaves = self._reader.read(plan) or (None, [])
        # Tensors reach the parent through shared memory. Arrays would be pickled down a pipe.
        return plan, nesting, [leaf if is_on_host(leaf) else as_tensor(leaf) for leaf in leaves]


def _first_to_die(workers: set[BaseProcess]) -> BaseProcess | None:
    ending = multiprocessing.connection.wait([w.sentinel for w in workers], _DYING_SECONDS)
    for worker in workers:
        if worker.sentinel in ending:
            worker.join()
            return worker
    return None


def _unchanged(batch: Any) -> Any:
    return batch


@contextlib.contextmanager
def _sigterm_blocked_from_birth() -> Iterator[None]:
    """Or a thread that starts in a worker before our code runs there could take the signal.

    A fork server is left alone, since it would pass the block on to processes that are not ours.
    """
    served = multiprocessing.get_start_method(allow_none=True) == "forkserver"
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [] if served else [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _heed_only_the_parents_sigterm(worker: int) -> None:
    """A launcher may signal every process. A worker's death would fail its parent in mid-save."""
    parent = os.getppid()

    def watch() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=watch, daemon=True).start()
