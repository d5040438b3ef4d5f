"""The user's computer, with an ssh key and a configuration that checks host keys strictly."""

import os
import sys

from tests.sshhosts.host import NAME_SERVICE, USER, make_key
from tests.sshhosts.namespaces import CAPTURE, Namespaces, finish
from tests.sshhosts.router import FOR_LAPTOP, LAPTOP, PUBLIC

# ssh finds ~ in /etc/passwd, not in $HOME.
_SCRIPT = f"""
hostname laptop
mount -t tmpfs tmpfs /run
echo "root:x:0:0::$home:/bin/bash" >/run/passwd
echo "127.0.0.1 localhost laptop" >/run/hosts
printf '{NAME_SERVICE}' >/run/nsswitch.conf
for file in passwd hosts nsswitch.conf; do mount --bind /run/$file /etc/$file; done
"""
_DEFAULTS = f"Host *\n  User {USER}\n  StrictHostKeyChecking yes\n  UpdateHostKeys no\n"


class Laptop:
    def __init__(self, router, home, shared):
        self.home = home
        self._ssh = home / ".ssh"
        self._ssh.mkdir(parents=True)
        self.public_key = make_key(self._ssh / "id_ed25519")
        (self._ssh / "config").write_text(_DEFAULTS)
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("XDG_", "SSH_", "PYTHONDONTWRITEBYTECODE"))
        }
        self.environment |= {
            "HOME": str(home),
            "SHARED": str(shared),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        }
        self.namespaces = Namespaces(_SCRIPT, home=home)
        reachable = [f"{FOR_LAPTOP}.0/24", f"{PUBLIC}.0/24"]
        router.connect(self.namespaces, "laptop", "eth0", LAPTOP, reachable)

    def start(self, *command, cwd=None, env=None, **options):
        """Takes Popen's options. `env` adds to the environment."""
        env = self.environment | (env or {})
        return self.namespaces.start(*command, cwd=cwd or os.getcwd(), env=env, **options)

    def run(self, *command, **options):
        return finish(self.start(*command, **CAPTURE | options))

    def processes(self):
        """All but the two that keep the laptop on."""
        everything = self.namespaces.processes()
        return [p for p in everything if p.pid != self.namespaces.pid and p.command != "cat"]

    def configure(self, alias, **settings):
        """These win over earlier settings."""
        lines = [f"Host {alias}\n", *(f"  {name} {value}\n" for name, value in settings.items())]
        config = self._ssh / "config"
        config.write_text("".join(lines) + config.read_text())

    def learn_host_key(self, host):
        names = ",".join([host.laptop_address, host.address, host.public_address])
        with (self._ssh / "known_hosts").open("a") as known:
            known.write(f"{names} {host.public_key}")

    def forget_host_key(self, host):
        known = self._ssh / "known_hosts"
        lines = known.read_text().splitlines(keepends=True)
        known.write_text("".join(x for x in lines if not x.startswith(f"{host.laptop_address},")))
