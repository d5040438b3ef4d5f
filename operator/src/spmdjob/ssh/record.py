"""What every host keeps of a job, so that any controller can take it up. It is a stored format."""

from typing import NamedTuple, Self

from pydantic import ValidationError

from spmdjob.api.base import Json, Model, first_mistake
from spmdjob.api.job import SPMDJob
from spmdjob.errors import ClusterError


class Stamp(NamedTuple):
    """The higher is the newer. Its first two fields are its writer's claim."""

    term: int
    token: str
    serial: int


class Addresses(Model):
    """Each host's, in order."""

    # Where the others of its world reach it.
    near: list[str]
    # Where other islands do. Empty in a job without islands.
    far: list[str]


class Record(Model):
    stamp: Stamp
    job: SPMDJob
    secret: str
    machines: list[str]
    addresses: Addresses
    ports: list[int]

    @classmethod
    def from_host(cls, stored: Json) -> Self:
        try:
            return cls.model_validate(stored, extra="ignore")
        except ValidationError as error:
            raise ClusterError(
                f"cannot read a job on the hosts, {first_mistake(error)}; "
                "was it run by a newer spmdjob?"
            ) from None
