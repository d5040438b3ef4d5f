"""Make an environment with Python and a CPU build of PyTorch: install_pytorch.py PINS FOLDER

PyPI's PyTorch for x86-64 Linux does not import without several gigabytes of CUDA libraries, which
PyTorch/XLA never calls. conda-forge's needs none, and py-rattler installs it without conda.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(pins: list[str], folder: Path) -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], pins, virtual_packages=machine)
    await rattler.install(packages, folder, show_progress=False)


def offer_libpython(folder: Path) -> None:
    """torch_xla links to libpython, and of this environment searches only its own `lib` for it."""
    (library,) = folder.glob("lib/libpython3.*.so.1.0")
    python = library.name.removeprefix("lib").removesuffix(".so.1.0")
    link = folder / "lib" / python / "site-packages" / "torch_xla" / "lib" / library.name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(library, link.parent))


if __name__ == "__main__":
    pins, folder = Path(sys.argv[1]), Path(sys.argv[2]).absolute()
    asyncio.run(install(pins.read_text().splitlines(), folder))
    offer_libpython(folder)
    # py-rattler's threads cannot be stopped, and can crash a Python that is shutting down:
    # https://github.com/PyO3/pyo3-async-runtimes/issues/40
    os._exit(0)
