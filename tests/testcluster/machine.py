"""What the cluster needs from this machine, and how to install it."""

import contextlib
import fcntl
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.testcluster.commands import run
from tests.testcluster.layout import CACHE, ROOT, TOOLS

# Each of Debian's packages, and a program or file that shows it is there.
_DEBIAN = {
    "buildah": "buildah",
    "busybox-static": "/usr/share/doc/busybox-static",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "containernetworking-plugins": "/usr/lib/cni/bridge",
    "debian-archive-keyring": "/usr/share/keyrings/debian-archive-keyring.gpg",
    "iproute2": "ip",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "openssl": "openssl",
    "runc": "runc",
    "tini": "tini-static",
}
_CONDA_FORGE = ROOT / "constraints" / "cluster.txt"
_APT = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]


def obstacle():
    """Why this machine cannot host the cluster, or None if it can."""
    if obstacle := tools_obstacle():
        return obstacle
    if os.geteuid() != 0:
        return "the test cluster needs root, for its namespaces and cgroups"
    if subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode:
        return "the test cluster needs to make namespaces, which this machine forbids"
    missing = missing_packages(_DEBIAN) + ["promtool"] * (not _has_promtool())
    if missing and not shutil.which("apt-get"):
        return f"the test cluster needs these Debian packages: {' '.join(missing)}"
    return None


def install():
    install_packages(_DEBIAN)
    install_tools()
    if not _has_promtool():
        with _alone("apt"):
            _unpack_promtool()


def install_packages(names):
    if not missing_packages(names):
        return
    with _alone("apt"):
        if missing := missing_packages(names):
            print(f"Installing {' '.join(missing)}", flush=True)
            _update_package_lists()
            quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            run(*_APT, "install", "--yes", "--no-install-recommends", *missing, env=quiet)


def tools_obstacle():
    if platform.system() != "Linux":
        return f"Kubernetes needs Linux, and this is {platform.system()}"
    if not tools_are_current() and not shutil.which("micromamba"):
        return "installing Kubernetes and its tools from conda-forge needs micromamba"
    return None


def install_tools(prefix=TOOLS, pins=_CONDA_FORGE):
    """Make an environment of conda-forge's packages. It needs no root."""
    if tools_are_current(prefix, pins):
        return
    with _alone("tools"):
        if tools_are_current(prefix, pins):
            return
        print(f"Installing the tools of {pins.relative_to(ROOT)}", flush=True)
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        run("micromamba", "create", "--yes", "--prefix", prefix, *channel, "--file", pins)
        shutil.copy(pins, prefix)


@contextlib.contextmanager
def _alone(name):
    """Several test workers may ask for an installer at once."""
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _update_package_lists():
    # Not checked: an unrelated source that cannot be reached must not stop the install.
    subprocess.run([*_APT, "update"], capture_output=True, check=False)


def _unpack_promtool():
    """conda-forge lacks it. Debian 12 has it in a package that, if installed, starts a server."""
    _update_package_lists()
    package = "promtool" if run("apt-cache", "search", "^promtool$").strip() else "prometheus"
    with tempfile.TemporaryDirectory() as folder:
        run(*_APT, "download", package, cwd=folder)
        run("dpkg-deb", "--extract", *Path(folder).glob("*.deb"), folder)
        shutil.copy(Path(folder, "usr/bin/promtool"), TOOLS / "bin")


def _has_promtool():
    return (TOOLS / "bin" / "promtool").exists() or shutil.which("promtool")


def missing_packages(names):
    return [name for name in names if not _exists(_DEBIAN[name])]


def _exists(sign):
    return Path(sign).exists() if sign.startswith("/") else shutil.which(sign)


def tools_are_current(prefix=TOOLS, pins=_CONDA_FORGE):
    installed = prefix / pins.name
    return installed.exists() and installed.read_text() == pins.read_text()
