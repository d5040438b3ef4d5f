"""Islands that hold different parts of one model, as the stages of a pipeline.

No stage can stand in for another. So when one is lost, the rest ask the operator to start all of
them again. All hosts of all stages make the same calls of `share` and `agree`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from spmd.islands.group import Islands
from spmd.islands.parcels import Parcel
from spmd.peers.group import Peers, require_same


class Stopper(Protocol):
    """What catches SIGTERM on a stage. Without one, the signal ends the process."""

    def has_had_sigterm(self) -> bool:
        """It asks no other host."""

    def stop_with_the_others(self) -> None:
        """A stage has had SIGTERM. All hosts of all stages hear so in the same round."""

    def leave_unsaved(self) -> None:
        """A stage is lost, so nothing can be saved, and this process is about to exit."""


class Stages:
    """Without islands, the whole job is one stage."""

    def __init__(self, islands: Islands | None, peers: Peers, count: int) -> None:
        self._islands, self._peers = islands, peers
        self.index, self.count = islands.island if islands else 0, count
        self.stopper: Stopper | None = None
        self._own: dict[str, Parcel] = {}
        self._failure: BaseException | None = None
        if islands:
            islands.leave_when(self._must_leave, self._leave)

    def share(self, topic: str, value: Any) -> list[Any]:
        """Each stage's small JSON value, which is that of its process of rank 0."""
        if self._islands is None:
            return [value]
        if error := self._failure:
            raise RuntimeError(
                f"island {self.index} failed in the middle of a step ({type(error).__name__}: "
                f"{error}). The others still wait for it there, so it cannot go on to {topic}; let "
                "that error end the script"
            ) from error
        said = self._islands.share(topic, [value, self._has_had_sigterm()])
        if len(said) < self.count:
            self._islands.start_over()
        if self.stopper and any(stops for _, stops in said.values()):
            self.stopper.stop_with_the_others()
        return [said[island][0] for island in range(self.count)]

    def agree(self, topic: str, settings: Mapping[str, object]) -> None:
        """Raises DisagreementError on every host unless all stages hold the same."""
        require_alike(self.share(topic, {name: str(value) for name, value in settings.items()}))

    @contextmanager
    def passing_parcels(self) -> Iterator[None]:
        """After an error in here, a round would wait for ever for stages that await a parcel."""
        try:
            yield
        except BaseException as error:
            self._failure = error if self._islands else None
            raise

    def send(self, island: int, label: str, parcel: Parcel) -> None:
        """To this process's opposite number. It never waits."""
        if self._islands is None:
            self._own[label] = parcel
        else:
            self._islands.send(island, label, parcel)

    def receive(self, island: int, label: str) -> Parcel:
        if self._islands is None:
            return self._own.pop(label)
        parcel = self._islands.receive(island, label)
        # A host that had its parcel would go on into a program that the others never run.
        if self._peers.any(label, parcel is None) or parcel is None:
            self._islands.start_over()
        return parcel

    def _has_had_sigterm(self) -> bool:
        return self.stopper is not None and self.stopper.has_had_sigterm()

    def _must_leave(self) -> bool:
        """While all stages are there, they finish the step and save it."""
        assert self._islands is not None
        present = set(self._islands.seated) - set(self._islands.departed)
        return len(present) < self.count and self._has_had_sigterm()

    def _leave(self) -> None:
        if self.stopper:
            self.stopper.leave_unsaved()


def require_alike(settings: list[dict[str, str]]) -> None:
    require_same({f"island {island}": own for island, own in enumerate(settings)})
