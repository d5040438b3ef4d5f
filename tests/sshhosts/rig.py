"""The hosts, the laptop and the network between them."""

import contextlib
import tempfile
from pathlib import Path

from tests.sshhosts import needs
from tests.sshhosts.host import Host
from tests.sshhosts.laptop import Laptop
from tests.sshhosts.router import Router


class Rig:
    def __init__(self, hosts, disk_mib=64):
        needs.install()
        folder = Path(tempfile.mkdtemp(prefix="sshhosts-"))
        folder.chmod(0o755)
        self.shared = folder / "shared"
        self.shared.mkdir()
        self.shared.chmod(0o777)
        with contextlib.ExitStack() as stack:
            self._router = Router(folder)
            stack.callback(self._router.namespaces.close)
            self.laptop = Laptop(self._router, folder / "laptop", self.shared)
            stack.callback(self.laptop.namespaces.close)
            self.hosts = [
                Host(self._router, number, folder, self.shared, self.laptop.public_key, disk_mib)
                for number in range(hosts)
            ]
            for host in self.hosts:
                stack.callback(host.close)
                host.boot()
                self.laptop.configure(host.name, HostName=host.laptop_address)
                self.laptop.learn_host_key(host)
            self.close = stack.pop_all().close
        self.names = ",".join(host.name for host in self.hosts)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def black_hole(self, *hosts):
        """While it lasts, packets between the laptop and these hosts, or all, vanish."""
        cables = [host.laptop_cable for host in hosts or self.hosts]
        return self._router.dropping(
            *(f"{way} {cable}" for cable in cables for way in ("-i", "-o"))
        )

    def firewall(self, host, ports):
        """While it lasts, peers' attempts to connect to these ports of the host vanish."""
        return self._router.dropping(f"-i back+ -o {host.peer_cable} -p tcp --syn --dport {ports}")

    def put_behind_jump_host(self, host, jump):
        self._router.add_rule(f"-A FORWARD -o {host.laptop_cable} -j DROP")
        self.laptop.configure(host.name, HostName=host.address, ProxyJump=jump.name)

    def put_behind_nat(self, host):
        """Peers reach it only at `public_address`, which is on none of its interfaces.

        That address also works from the laptop, and from the host itself.
        """
        inner, outer = host.address, host.public_address
        for rule in (
            f"-t mangle -A PREROUTING -d {inner} -j DROP",
            f"-t nat -A PREROUTING -d {outer} -j DNAT --to-destination {inner}",
            f"-t nat -A POSTROUTING -s {inner} -j SNAT --to-source {outer}",
        ):
            self._router.add_rule(rule)
