"""The SPMDJob resource as a whole."""

import re
from typing import Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from spmdjob.api.base import GROUP, Json, Model
from spmdjob.api.migration import migrated
from spmdjob.api.shape import MAX_HOST_NAME
from spmdjob.api.spec import Spec
from spmdjob.api.status import Status, Time

# The job's name is also its Service's, which must be an RFC 1035 label.
NAME_PATTERN = "^[a-z]([-a-z0-9]*[a-z0-9])?$"
NAME_RULE = "use lower-case letters, digits and '-', start with a letter, and do not end with '-'"

# On a job that runs over ssh: its machines' names, in the order of its hosts.
MACHINES_ANNOTATION = f"{GROUP}/machines"


class Metadata(Model):
    model_config = ConfigDict(extra="allow")

    name: str
    namespace: str | None = None
    uid: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    creation_timestamp: Time | None = None
    generation: int | None = None
    resource_version: str | None = None
    deletion_timestamp: Time | None = None


class SPMDJob(Model):
    """One JAX or PyTorch/XLA program, run on every host of one or more slices."""

    api_version: Literal["spmdjob.dev/v1alpha1"]
    kind: Literal["SPMDJob"]
    metadata: Metadata
    spec: Spec
    status: Status | None = None

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def uid(self) -> str:
        """A job that no server has stored has a placeholder."""
        return self.metadata.uid or "00000000-0000-0000-0000-000000000000"

    @property
    def machines(self) -> list[str]:
        """Empty unless it runs over ssh, where it has no namespace."""
        stated = (self.metadata.annotations or {}).get(MACHINES_ANNOTATION)
        return stated.split(",") if stated and self.metadata.namespace is None else []

    @property
    def has_ended(self) -> bool:
        return self.status is not None and self.status.phase.final

    def for_slice(self, slice_id: int) -> Self:
        """The job with the status that governs this slice's hosts."""
        if self.status is None or not self.status.islands:
            return self
        return self.model_copy(update={"status": self.status.of_slice(slice_id)})

    @classmethod
    def from_manifest(cls, manifest: Json) -> Self:
        """Read what a user wrote. An unknown field is an error, and a status is dropped."""
        return cls.model_validate({**manifest, "status": None}, by_name=False)

    @classmethod
    def from_server(cls, stored: Json) -> Self:
        """Read a stored job. During an upgrade the CRD may know fields that this code does not."""
        return cls.model_validate(stored, extra="ignore")

    @field_validator("status")
    @classmethod
    def _migrate(cls, status: Status | None) -> Status | None:
        return status and migrated(status)

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if not re.fullmatch(NAME_PATTERN, self.name):
            raise ValueError(f"the name {self.name} cannot make legal host names; {NAME_RULE}")
        longest = MAX_HOST_NAME - len(self.spec.shape.last_host.name(""))
        if len(self.name) > longest:
            raise ValueError(
                f"the name has {len(self.name)} characters, too many for legal host names; "
                f"a job of this size allows {longest}"
            )
        if len(self.name) > (longest := self.spec.shape.longest_name_for_host_lists):
            raise ValueError(
                f"the name has {len(self.name)} characters, too many for the slice's host list to "
                f"fit in one variable; a slice of this size allows {longest}"
            )
        return self
