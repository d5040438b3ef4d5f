"""The machines of a job, and this computer's note of which they were."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import quote

from spmdjob.errors import Invalid
from spmdjob.ssh.naming.machine import Machine


@dataclass(frozen=True)
class Site:
    machines: tuple[Machine, ...]
    python: str = "python3"

    @classmethod
    def named(cls, ssh: Sequence[str], tpu_vms: Sequence[str]) -> Self:
        if ssh and tpu_vms:
            raise Invalid("--ssh and --tpu-vm both name the hosts; use one of them")
        if tpu_vms:
            from spmdjob.ssh.naming.tpu_vms import describe

            machines = describe(tpu_vms)
        else:
            from spmdjob.ssh.naming.host_lists import read_machines

            machines = read_machines(ssh)
        return cls(tuple(machines))

    def with_python(self, python: str | None) -> Self:
        # A login starts in the home folder, and ~ would not survive being quoted.
        return replace(self, python=re.sub("^~/", "./", python)) if python else self

    @property
    def names(self) -> list[str]:
        return [machine.name for machine in self.machines]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        stored = json.loads(text)
        machines = (
            Machine(**one | {name: tuple(one[name]) for name in ("options", "known_addresses")})
            for one in stored["machines"]
        )
        return cls(tuple(machines), stored["python"])


def remember(job_name: str, site: Site) -> None:
    """It only saves typing, so a computer that cannot keep it does without."""
    with contextlib.suppress(OSError):
        _note(job_name).parent.mkdir(0o700, parents=True, exist_ok=True)
        _note(job_name).write_text(site.to_json(), "utf-8")


def recall(job_name: str) -> Site | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return Site.from_json(_note(job_name).read_bytes())
    return None


def remembered() -> list[str] | None:
    """None if no job has ever been run over ssh from here."""
    folder = _note("").parent
    return sorted(note.stem for note in folder.glob("*.json")) if folder.is_dir() else None


def forget(job_name: str, site: Site | None = None) -> None:
    """With `site`, only if the note is about those machines."""
    if (known := recall(job_name)) and (site is None or site.names == known.names):
        with contextlib.suppress(OSError):
            _note(job_name).unlink()


def _note(job_name: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "spmdjob", "ssh", quote(job_name, safe="") + ".json")
