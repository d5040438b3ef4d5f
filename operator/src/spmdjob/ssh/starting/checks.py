"""Judges what a machine has said of itself, before a job starts on it. No I/O."""

from collections.abc import Iterator, Mapping

from spmd_supervisor.command import tpu_lock
from spmdjob.api.base import Json
from spmdjob.ssh.reaching.fleet import Remote

# For the job's own files and its first lines of output.
_SPARE_BYTES = 16 * 2**20
_DEVICE_FILES = {"tpu": "/dev/accel0 or /dev/vfio/0", "gpu": "/dev/nvidia0"}


def program_to_find(command: list[str]) -> str | None:
    """One in the working folder has yet to be sent, and one with a variable is not yet known."""
    name = command[0]
    return None if "$" in name or ("/" in name and not name.startswith("/")) else name


def lacks(survey: Json, program: str | None, device: str | None, code_bytes: int) -> Iterator[str]:
    """What would be wrong even if nothing else ran on the machine."""
    if survey["free"] < (needed := code_bytes + _SPARE_BYTES):
        yield (
            f"its home folder has {survey['free'] / 2**20:.0f} MiB free, and the job needs "
            f"{needed / 2**20:.0f} MiB; free some disk space"
        )
    if not survey["has_program"]:
        where = "" if "/" in (program or "") else f" on its PATH ({survey['path']})"
        yield (
            f"it has no program {program}{where}; change the command, or name a virtual "
            "environment's interpreter with --python"
        )
    if device and not survey["devices"]["found"]:
        yield (
            f"it has no {device.upper()} (no {_DEVICE_FILES[device]}); to rehearse on its CPUs, "
            "use --set env.JAX_PLATFORMS=cpu, or for PyTorch --set env.PJRT_DEVICE=CPU"
        )


def occupants(survey: Json, device: str | None) -> Iterator[str]:
    if survey["busy"]:
        yield survey["busy"]
    elif device:
        for pid, command in survey["devices"]["holders"][:3]:
            yield f"process {pid} ({command}) holds its {device.upper()}; end it with `kill {pid}`"
        if survey["devices"]["anothers_lock"] and not survey["devices"]["holders"]:
            yield f"another user has left libtpu's lock file; run `sudo rm {tpu_lock.PATH}` there"


def twins(surveys: Mapping[Remote, Json]) -> dict[Remote, str]:
    """Either of two names for one machine may have been the one to find it taken."""
    names: dict[str, list[Remote]] = {}
    for remote in sorted(surveys, key=lambda remote: remote.index):
        names.setdefault(surveys[remote]["identity"], []).append(remote)
    problem = "these are one machine; name it once, and use processesPerHost for several processes"
    return {remote: problem for same in names.values() if len(same) > 1 for remote in same}
