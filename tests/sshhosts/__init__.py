"""Machines with a real sshd, and a laptop that reaches them, in namespaces of this machine.

    python -m tests.sshhosts 2 -- spmdjob run job.yaml --ssh vm0,vm1 --code .
    python -m tests.sshhosts 2 -- bash

In tests/ssh, the fixture `make_rig(n)` gives a `Rig` of n hosts, and `rig` one of two.

    with Rig(2) as rig:
        vm0, vm1 = rig.hosts
        rig.laptop.run("ssh", "vm0", "hostname")         # a CompletedProcess, with text
        rig.laptop.start("spmdjob", "wait", "demo")      # a Popen of the command itself
        rig.names                                        # "vm0,vm1"
        rig.shared                                       # one folder, at one path, for everyone

        vm1.run("cat", "/proc/sys/kernel/random/boot_id")    # as the user, without ssh; or `start`
        vm1.home, vm1.path("/tmp")                       # its files, as the test sees them
        vm1.processes()                                  # the user's: [Process(pid, command)]
        vm1.power_off(); vm1.boot(); vm1.reboot()
        vm1.drop_connections()
        with rig.black_hole(vm1): ...                    # from the laptop; all hosts if none named
        with rig.firewall(vm1, 8600): ...                # from its peers; "1:65535" is a range
        vm1.fill_disk(); vm1.free_disk()
        vm1.add_banner(); vm1.refuse_user_key(); vm1.change_host_key(); vm1.add_accelerator()
        vm1.resolve_own_name()                           # to vm1.address
        rig.laptop.forget_host_key(vm1)
        rig.put_behind_jump_host(vm1, vm0)
        rig.put_behind_nat(vm1)                          # peers now need vm1.public_address

The laptop knows a host by its alias, which leads to `laptop_address`. Hosts reach each other only
at `address`, and a host's name resolves only on itself, to 127.0.1.1. No default route exists.

The laptop is root, with this machine's files but a home of its own. A host's user is `trainer`, who
has the system's bare `python3`. A host sees the checkout, read-only, so `--python` can name
`JAX_PYTHON` or `TORCH_PYTHON`. Its /tmp is its own. Only its home survives a reboot.
"""

from tests.sshhosts.needs import JAX_PYTHON, RSYNC, TORCH_PYTHON, obstacle
from tests.sshhosts.rig import Rig

__all__ = ["JAX_PYTHON", "RSYNC", "TORCH_PYTHON", "Rig", "obstacle"]
