"""What hosts compare before they train on a batch together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spmd.errors import DisagreementError
from spmd.peers.group import require_same
from spmd.rows.local_batch import Form, LocalBatch
from spmd.rows.placing import Specs
from spmd.rows.shares import MeshMap


def placement_settings(mesh: MeshMap, batch_axes: Any, specs: Specs) -> dict[str, object]:
    axes = [batch_axes] if isinstance(batch_axes, str) else batch_axes
    return {
        "mesh": mesh,
        "the order of the mesh's devices": mesh.fingerprint,
        "batch_axes": list(mesh.axis_names[:1] if axes is None else axes),
        "specs": sorted(f"{list(path)}: {tuple(spec)}" for path, spec in specs.items()),
    }


def form_post(batch: LocalBatch | None) -> Any:
    """A host's part in `common_form`."""
    return batch and {"leaves": batch.form.describe(), "form": batch.form.to_json()}


def common_form(posts: Mapping[str, Any]) -> Any:
    """The form that all hosts with data have, as JSON, or None if no host has any."""
    known = {host: post for host, post in posts.items() if post}
    require_same({host: post["leaves"] for host, post in known.items()})
    return next((post["form"] for post in known.values()), None)


def form_to_use(batch: LocalBatch | None, agreed: Any) -> Form:
    return batch.form if batch else Form.from_json(agreed)


def require_equal_copies(checksums: Mapping[str, Mapping[str, Any]], advice: str) -> None:
    """Frameworks trust that hosts which hold the same rows supply the same values."""
    first_seen: dict[str, tuple[str, Any]] = {}
    for host, held in checksums.items():
        for rows, checksum in held.items():
            other, expected = first_seen.setdefault(rows, (host, checksum))
            if checksum != expected:
                raise DisagreementError(
                    f"{other} and {host} both hold {rows}, but read different data; {advice}"
                )
