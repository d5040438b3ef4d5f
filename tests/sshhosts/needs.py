"""What the hosts need from this machine, and how to install it."""

import os
import platform
import shutil
import subprocess

from tests.testcluster import machine
from tests.testcluster.layout import CACHE, ROOT

JAX_PYTHON = ROOT / ".venv/bin/python"
TORCH_PYTHON = ROOT / ".venv-torch/bin/python"
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"

# conda-forge's, because installing Debian's sshd starts a server.
_TOOLS = CACHE / "ssh-tools"
_PINS = ROOT / "constraints/ssh.txt"
_DEBIAN = ["iproute2", "iptables"]
SSHD = _TOOLS / "bin/sshd"
RSYNC = _TOOLS / "bin/rsync"


def obstacle():
    """Why this machine cannot have the hosts, or None if it can."""
    if platform.system() != "Linux" or os.geteuid() != 0:
        return "the ssh hosts need root on Linux, for their namespaces"
    if subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode:
        return "the ssh hosts need to make namespaces, which this machine forbids"
    if not machine.tools_are_current(_TOOLS, _PINS) and not shutil.which("micromamba"):
        return "installing sshd from conda-forge needs micromamba"
    if (missing := machine.missing_packages(_DEBIAN)) and not shutil.which("apt-get"):
        return f"the ssh hosts need these Debian packages: {' '.join(missing)}"
    for program in ("python3", "ssh", "ssh-keygen"):
        if not shutil.which(program, path=SYSTEM_PATH):
            return f"the ssh hosts need the system's {program}"
    return None


def install():
    machine.install_packages(_DEBIAN)
    machine.install_tools(_TOOLS, _PINS)
