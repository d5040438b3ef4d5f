"""The ways in which a stream offers its position, behind one face.

Grain's iterators have `get_state` and `set_state`. Hugging Face's `IterableDataset` and torchdata's
`StatefulDataLoader` have `state_dict` and `load_state_dict`, on the iterable and not its iterator.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

_PROTOCOLS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))
# Hugging Face keeps a loaded state here. Its `state_dict` does not show it, and every later pass
# would start from it too.
_LOADED = "_starting_state_dict"
# Grain gives an endless dataset the largest length, which batching then divides.
_ENDLESS = 2**40


class Stream:
    """What a script gave to `feed`, as an iterator that may be moved."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source
        self._iterator: Iterator[Any] | None = None
        self._loaded = getattr(source, _LOADED, None)
        self._is_moved = False
        self._own = _methods(source)
        self.name = type(source).__name__

    @property
    def offers_position(self) -> bool:
        return self._methods() is not None

    @property
    def length(self) -> int | None:
        with suppress(Exception):  # Loaders define `__len__` whether or not they can answer.
            if (length := len(self._source)) < _ENDLESS:  # type: ignore[arg-type]
                return length
        return None

    @property
    def has_shuffle_buffer(self) -> bool:
        """Hugging Face's. In a mixture, the batch that is checked may have no row from it."""
        dataset = getattr(self._source, "dataset", self._source)
        return _has_buffer(getattr(dataset, "_ex_iterable", None))

    def position(self) -> Any:
        """Where the next batch comes from. It may be the stream's own, live object."""
        self._started()
        return self._require_methods()[0]()

    def position_as_given(self) -> Any:
        return self._loaded or self._require_methods()[0]()

    def move_to(self, position: Any) -> None:
        # An iterator that has ended need not be able to go back.
        self._iterator = None
        self._require_methods()[1](position)
        self._is_moved = True

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._started())
        finally:
            if self._is_moved and hasattr(self._source, _LOADED):
                setattr(self._source, _LOADED, self._loaded)
            self._is_moved = False

    def _started(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = iter(self._source)
        return self._iterator

    def _methods(self) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
        return self._own or _methods(self._started())

    def _require_methods(self) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        methods = self._methods()
        assert methods is not None
        return methods


def _has_buffer(stage: Any) -> bool:
    if stage is None:
        return False
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return getattr(stage, "buffer_size", 1) > 1 or any(map(_has_buffer, inner))


def _methods(holder: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    for get, put in _PROTOCOLS:
        if callable(getattr(holder, get, None)) and callable(getattr(holder, put, None)):
            return getattr(holder, get), getattr(holder, put)
    return None
