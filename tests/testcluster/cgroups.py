"""A cgroup for each node, which the node then sees as the root of its own tree."""

import hashlib
import json
import time
from pathlib import Path

from tests.testcluster.commands import run
from tests.testcluster.layout import ROOT, STATE

_MOUNT = Path("/sys/fs/cgroup")
_NAME = f"spmdjob-{hashlib.sha256(bytes(ROOT)).hexdigest()[:8]}"
_RECORD = STATE / "cgroups.json"
_KUBELET_NEEDS = {"cpu", "cpuset", "memory", "pids"}


def create():
    """Make the cluster's cgroups and record, for each hierarchy, where it is and how it mounts."""
    hierarchies = _version_2() if (_MOUNT / "cgroup.controllers").exists() else _version_1()
    _RECORD.write_text(json.dumps(hierarchies))
    for hierarchy in hierarchies:
        top = Path(hierarchy["top"])
        _make(top)
        if hierarchy["point"] == str(_MOUNT):
            _delegate(top)


def _version_2():
    # At the root, since a v2 cgroup that holds processes, as the caller's does, cannot delegate.
    if missing := _KUBELET_NEEDS - set((_MOUNT / "cgroup.subtree_control").read_text().split()):
        raise SystemExit(
            f"The kubelet needs the cgroup controllers {', '.join(sorted(missing))}. Enable them "
            f"in {_MOUNT}/cgroup.subtree_control, a host-wide setting that is yours to change."
        )
    return [{"point": str(_MOUNT), "type": "cgroup2", "options": "rw", "top": str(_MOUNT / _NAME)}]


def _version_1():
    # Under the caller's own cgroups, so that its limits hold for the nodes too.
    own = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own[controllers] = path.lstrip("/")
    hierarchies = []
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, kind, options = line.split()[:4]
        if kind in ("cgroup", "cgroup2") and Path(point).parent == _MOUNT:
            words = set(options.split(","))
            name = next((c for c in own if c and set(c.split(",")) <= words), "")
            top = Path(point, own[name]) if Path(point, own[name]).is_dir() else Path(point)
            options = f"none,{name}" if name.startswith("name=") else name or "rw"
            hierarchies.append(
                {"point": point, "type": kind, "options": options, "top": str(top / _NAME)}
            )
    return hierarchies


def _make(folder):
    folder.mkdir(exist_ok=True)
    if (folder / "cpuset.mem_exclusive").exists():
        # A v1 cpuset starts empty, and no process can join it.
        for name in ("cpuset.cpus", "cpuset.mems"):
            (folder / name).write_text((folder.parent / name).read_text())
        (folder / "cgroup.clone_children").write_text("1")


def _delegate(folder):
    controllers = (folder / "cgroup.controllers").read_text().split()
    (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))


def _recorded():
    return json.loads(_RECORD.read_text()) if _RECORD.exists() else []


def join(node):
    """Move this process into an empty cgroup for the node."""
    for hierarchy in _recorded():
        folder = Path(hierarchy["top"], node)
        _remove(folder)
        _make(folder)
        (folder / "cgroup.procs").write_text("0")


def join_for_memory(name):
    """Count this process's memory as the cluster's. Under v1, it shares the CPU as it did."""
    folder = memory_folder() / name
    _make(folder)
    (folder / "cgroup.procs").write_text("0")


def memory_folder():
    """The cgroup that counts the memory of the whole cluster."""
    (top,) = (h["top"] for h in _recorded() if Path(h["point"]).name in (_MOUNT.name, "memory"))
    return Path(top)


def mount_own_tree():
    """Inside a node's cgroup and mount namespaces, with a fresh /sys: mount what it may see."""
    hierarchies = _recorded()
    unified = hierarchies[0]["point"] == str(_MOUNT)
    if not unified:
        run("mount", "-t", "tmpfs", "tmpfs", _MOUNT)
    for hierarchy in hierarchies:
        point = Path(hierarchy["point"])
        point.mkdir(exist_ok=True)
        run("mount", "-t", hierarchy["type"], "-o", hierarchy["options"], "cgroup", point)
        if "," in point.name:
            for controller in point.name.split(","):
                (_MOUNT / controller).symlink_to(point.name)
    if unified:
        leaf = _MOUNT / "system"
        leaf.mkdir()
        # A v2 cgroup can hand its controllers down only while it holds no process itself.
        for pid in (_MOUNT / "cgroup.procs").read_text().split():
            (leaf / "cgroup.procs").write_text(pid)
        _delegate(_MOUNT)


def remove():
    for hierarchy in _recorded():
        _remove(Path(hierarchy["top"]))


def _remove(folder):
    if not folder.exists():
        return None
    for child in folder.iterdir():
        if child.is_dir():
            _remove(child)
    deadline = time.monotonic() + 30
    while True:
        try:
            return folder.rmdir()
        except OSError:
            # Busy while the last of its killed processes leave.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
