"""What a pod's init container runs: `install FOLDER [PARTS CODE]`.

It copies the supervisor and the runtime into a shared volume, and unpacks the job's code, if any.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

from spmd_supervisor.install.bundle import BadBundle, unpack


def install(folder: Path) -> None:
    for package in ("spmd", "spmd_supervisor"):
        spec = importlib.util.find_spec(package)
        assert spec is not None
        assert spec.origin is not None
        shutil.copytree(
            Path(spec.origin).parent,
            folder / package,
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )


if __name__ == "__main__":
    install(Path(sys.argv[1]))
    if sys.argv[2:]:
        parts = sorted(Path(sys.argv[2]).glob("[0-9]*"))
        try:
            unpack(b"".join(part.read_bytes() for part in parts), Path(sys.argv[3]))
        except BadBundle as error:
            sys.exit(f"spmdjob: cannot unpack the job's code: {error}")
