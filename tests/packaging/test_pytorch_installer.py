"""The script that makes the PyTorch environment, for `make env-torch` and for the image."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "images" / "torch-xla" / "install_pytorch.py"

# The real library crashes a shutting-down Python now and then. This one does so every time.
RATTLER = """
import atexit, os, types

atexit.register(os.abort)
VirtualPackage = types.SimpleNamespace(detect=list)

async def solve(channels, pins, **options):
    return pins

async def install(packages, folder, **options):
    (folder / "lib").mkdir(parents=True)
    (folder / "lib" / "libpython3.12.so.1.0").write_text("library")
"""


def test_a_finished_installation_succeeds_though_the_installer_cannot_shut_down(tmp_path):
    (tmp_path / "rattler.py").write_text(RATTLER)
    (tmp_path / "pins").write_text("pytorch\n")

    subprocess.run(
        [sys.executable, SCRIPT, "pins", "made"],
        cwd=tmp_path,
        env={"PYTHONPATH": str(tmp_path)},
        check=True,
    )

    link = tmp_path / "made/lib/python3.12/site-packages/torch_xla/lib/libpython3.12.so.1.0"
    assert link.read_text() == "library"
