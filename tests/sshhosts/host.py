"""One machine with sshd and Python, and the accidents that can befall it."""

import contextlib
import os
import re
import signal
import stat
import sys
from pathlib import Path

from tests.sshhosts.namespaces import CAPTURE, Namespaces, finish
from tests.sshhosts.needs import JAX_PYTHON, SSHD, SYSTEM_PATH, TORCH_PYTHON
from tests.sshhosts.router import FOR_LAPTOP, FOR_PEERS, LAPTOP, PUBLIC
from tests.testcluster.commands import run
from tests.testcluster.layout import ROOT

USER, UID, HOME = "trainer", 2000, "/home/trainer"
NAME_SERVICE = "passwd: files\ngroup: files\nhosts: files\n"

_BOOT = Path(__file__).with_name("boot.sh").read_text()
_PASSWD = f"""\
root:x:0:0::/root:/bin/bash
sshd:x:100:65534::/var/empty:/usr/sbin/nologin
{USER}:*:{UID}:{UID}::{HOME}:/bin/bash
"""
_SSHD_CONFIG = """\
HostKey {etc}/host_key
AuthorizedKeysFile {etc}/authorized_keys
Banner {etc}/banner
PidFile /run/sshd.pid
AddressFamily inet
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
PerSourcePenalties no
# The default costs some clients a tenth of a second of CPU for each connection.
KexAlgorithms curve25519-sha256
SetEnv PATH=/usr/bin:/bin TPU_SKIP_MDS_QUERY=1
"""


def make_key(path):
    """Returns the public half."""
    path.unlink(missing_ok=True)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path)
    return path.with_suffix(".pub").read_text()


class Host:
    def __init__(self, router, number, folder, shared, user_key, disk_mib):
        self.name = f"vm{number}"
        self.laptop_address = f"{FOR_LAPTOP}.{10 + number}"
        self.address = f"{FOR_PEERS}.{10 + number}"
        self.public_address = f"{PUBLIC}.{10 + number}"
        self.laptop_cable, self.peer_cable = f"front{number}", f"back{number}"
        self._router, self._shared, self._namespaces = router, shared, None

        self._etc = folder / self.name
        self._etc.mkdir()
        self.public_key = make_key(self._etc / "host_key")
        for name, text in {
            "authorized_keys": user_key,
            "group": f"root:x:0:\ntty:x:5:\n{USER}:x:{UID}:\n",
            "hosts": f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n",
            "nsswitch.conf": NAME_SERVICE,
            "passwd": _PASSWD,
            "sshd_config": _SSHD_CONFIG.format(etc=self._etc),
        }.items():
            (self._etc / name).write_text(text)

        self._disk = self._etc / "disk"
        options = f"size={disk_mib}m,mode=755,uid={UID},gid={UID},X-mount.mkdir"
        router.run("mount", "-t", "tmpfs", "-o", options, "tmpfs", self._disk)
        self.home = router.namespaces.path(self._disk)

    @property
    def is_on(self):
        return self._namespaces is not None

    def boot(self):
        read_only = _project_folders()
        self._namespaces = Namespaces(
            _BOOT,
            inside=self._router.namespaces,
            name=self.name,
            sshd=SSHD,
            etc=self._etc,
            disk=self._disk,
            home=HOME,
            read_only=":".join(read_only),
            writable=f"{self._etc}:{self._shared}",
            covered=":".join(_folders_to_cover([*read_only, self._shared])),
        )
        peers = [f"{FOR_PEERS}.0/24", f"{PUBLIC}.0/24"]
        connect = self._router.connect
        connect(self._namespaces, self.peer_cable, "eth0", self.address, peers)
        connect(self._namespaces, self.laptop_cable, "eth1", self.laptop_address, [LAPTOP])

    def power_off(self):
        """The cables go first, so that nobody hears its connections close."""
        self._router.cut(self.laptop_cable)
        self._router.cut(self.peer_cable)
        self.close()

    def reboot(self):
        self.power_off()
        self.boot()

    def close(self):
        if self.is_on:
            self._namespaces.close()
            self._namespaces = None

    def path(self, path):
        return self._namespaces.path(path)

    def start(self, *command, **options):
        env = {"HOME": HOME, "PATH": SYSTEM_PATH, "TPU_SKIP_MDS_QUERY": "1"}
        return self._namespaces.start(*command, cwd=HOME, user=UID, env=env, **options)

    def run(self, *command, **options):
        return finish(self.start(*command, **CAPTURE | options))

    def processes(self):
        """The user's, apart from sshd's own."""
        return [p for p in self._namespaces.processes(UID) if not p.command.startswith("sshd")]

    def connections(self):
        """The sshd process of each ssh connection that has logged in."""
        return [p for p in self._namespaces.processes(UID) if p.command.startswith("sshd")]

    def logins(self):
        return (self._etc / "sshd.log").read_text().count("Accepted publickey")

    def bytes_from_laptop(self):
        """Since it booted."""
        return int(self.path("/sys/class/net/eth1/statistics/rx_bytes").read_text())

    def own_pid(self, pid):
        """What the host calls a process that the test knows by this number."""
        return int(re.search(r"NSpid:.*\t(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    def drop_connections(self):
        for process in self.connections():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)

    def fill_disk(self, leave_mib=0):
        with (self.home / "filler").open("ab", buffering=0) as filler:
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(2**20))
            filler.truncate(filler.tell() - leave_mib * 2**20)

    def free_disk(self):
        (self.home / "filler").unlink()

    def add_banner(self):
        (self._etc / "banner").write_text("*** Authorised use only ***\n")
        # Debian's bash reads it for commands that come from sshd.
        (self.home / ".bashrc").write_text(r"printf 'Welcome!\n{ quota: 93%% \377 used'" + "\n")

    def refuse_user_key(self):
        (self._etc / "authorized_keys").write_text(make_key(self._etc / "stranger"))

    def change_host_key(self):
        self.public_key = make_key(self._etc / "host_key")
        self.reboot()

    def resolve_own_name(self):
        """Its name leads to `address`, as on Google's machines."""
        (self._etc / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {self.name}\n")

    def add_accelerator(self):
        """/dev/accel0 is another name for /dev/full, until the next boot."""
        os.mknod(self.path("/dev/accel0"), stat.S_IFCHR, os.makedev(1, 7))
        self.path("/dev/accel0").chmod(0o666)


def _project_folders():
    """The checkout, and the Pythons that its environments were made from."""
    pythons = [Path(python).resolve() for python in (sys.executable, JAX_PYTHON, TORCH_PYTHON)]
    prefixes = {python.parents[1] for python in pythons if not python.is_relative_to(ROOT)}
    return sorted(map(str, {ROOT, *prefixes} - {Path("/usr")}))


def _folders_to_cover(kept):
    """A host's own folders, and any that would keep its user from what it should see."""
    above = {parent for folder in kept for parent in Path(folder).parents}
    closed = {folder for folder in above if not folder.stat().st_mode & stat.S_IXOTH}
    covered = closed | {Path("/tmp"), Path("/home"), Path("/var")}
    return sorted(str(folder) for folder in covered if covered.isdisjoint(folder.parents))
