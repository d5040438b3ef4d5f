"""Breaking the network."""

import contextlib

from spmd_supervisor.protocol import wire


@contextlib.contextmanager
def cut_off(cluster, *nodes):
    """As a NetworkPolicy would: nothing reaches the supervisors' port on these nodes."""

    def change(flag):
        rule = ["FORWARD", "-p", "tcp", "--dport", wire.PORT, "-j", "DROP"]
        for node in nodes:
            cluster.run(
                "nsenter", f"--net=/run/netns/{node}", "iptables", "-t", "mangle", flag, *rule
            )

    change("--insert")
    try:
        yield
    finally:
        change("--delete")
