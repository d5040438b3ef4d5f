"""The network: a router with a cable to each interface. It also holds the hosts' disks."""

import contextlib

from tests.sshhosts.namespaces import Namespaces
from tests.testcluster.commands import run

LAPTOP = "192.0.2.2"
_GATEWAY = "192.0.2.1"
# The first three bytes of each kind of address that a host has.
FOR_LAPTOP, FOR_PEERS, PUBLIC = "198.51.100", "10.77.0", "203.0.113"

_SCRIPT = f"""
mount -t tmpfs tmpfs /run
ip address add {_GATEWAY}/32 dev lo
ip route add unreachable {FOR_LAPTOP}.0/24
ip route add unreachable {FOR_PEERS}.0/24
cd /proc/sys/net/ipv4
echo 1 >ip_forward
echo 0 | tee icmp_ratelimit conf/all/rp_filter >conf/default/rp_filter
"""


class Router:
    def __init__(self, folder):
        """It removes the folder when it ends, so that a killed test leaves no files either."""
        remover = ["sh", "-c", '"$@"; rm -rf --one-file-system "$0"', folder]
        self.namespaces = Namespaces(_SCRIPT, wrapper=remover)

    def run(self, *command, **options):
        return run(*self.namespaces.enter, *command, **options)

    def connect(self, computer, cable, interface, address, reachable):
        here = [
            f"link add {cable} up type veth peer name {interface} netns {computer.pid}",
            f"route add {address}/32 dev {cable}",
        ]
        there = [
            f"address add {address}/32 dev {interface}",
            f"link set {interface} up",
            *(f"route add {to} via {_GATEWAY} dev {interface} onlink" for to in reachable),
        ]
        self.run("ip", "-batch", "-", input="\n".join(here))
        run(*computer.enter, "ip", "-batch", "-", input="\n".join(there))

    def cut(self, cable):
        self.run("ip", "link", "delete", cable)

    def add_rule(self, rule):
        self.run("iptables", *rule.split())

    @contextlib.contextmanager
    def dropping(self, *matches):
        for match in matches:
            self.add_rule(f"-A FORWARD {match} -j DROP")
        try:
            yield
        finally:
            for match in matches:
                self.add_rule(f"-D FORWARD {match} -j DROP")
