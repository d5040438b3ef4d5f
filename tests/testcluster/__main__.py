"""python -m tests.testcluster up | down

And under .cluster/run, where NAME is a node or a part of the control plane, such as apiserver:
    kill NAME | start NAME | ctr NODE ARGUMENT...
"""

import sys

from tests.testcluster import lifecycle, machine
from tests.testcluster.commands import CommandFailed, kill_daemon, namespace_init, run, start_daemon


def up():
    if obstacle := machine.obstacle():
        sys.exit(f"Cannot start: {obstacle}.")
    if lifecycle.is_up():
        sys.exit("The test cluster is already up. To start afresh: make cluster-down cluster-up")
    lifecycle.up()
    print("The test cluster is up. Try: .cluster/run kubectl apply -f examples/lm/job.yaml")


def ctr(node, *arguments):
    enter = ["nsenter", f"--target={namespace_init(node)}", "--mount"]
    print(run(*enter, "ctr", "--namespace=k8s.io", *arguments), end="")


VERBS = {"up": up, "down": lifecycle.down, "kill": kill_daemon, "start": start_daemon, "ctr": ctr}

if len(sys.argv) < 2 or sys.argv[1] not in VERBS:
    sys.exit(__doc__)
try:
    VERBS[sys.argv[1]](*sys.argv[2:])
except CommandFailed as failure:
    sys.exit(f"Failed: {failure}")
