"""What a pod's init container runs: copy the supervisor and the runtime into a shared volume."""

import importlib.util
import shutil
import sys
from pathlib import Path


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
