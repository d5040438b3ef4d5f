"""How much one operator can carry, on the test cluster's real API server."""

import subprocess
import sys

MEASURES = ("orders", "first_step", "creation", "many", "soak", "size", "crowd")


def main(*names: str) -> None:
    # Not at the top: the operator under measure is started through this package.
    from benchmarks._cluster import own_namespace
    from benchmarks.scale import first_step, limits, orders, table
    from tests.testcluster import machine
    from tests.testcluster.layout import ROOT, RUN

    if obstacle := machine.obstacle():
        print(f"Skipped: {obstacle}.")
        return
    # A bad setting is refused before the cluster is started.
    limits.cap_bytes()
    limits.most_hosts()
    simulated = list(names or MEASURES)
    with own_namespace() as namespace, limits.capped():
        table.head()
        if "orders" in simulated:
            simulated.remove("orders")
            orders.measure()
        if "first_step" in simulated:
            simulated.remove("first_step")
            first_step.measure(namespace)
        if simulated:
            command = [RUN, sys.executable, "-m", f"{__name__}.simulated", *simulated]
            # It stops when its input closes. The cap is lifted only after it has.
            run = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, start_new_session=True)
            try:
                run.wait()
            finally:
                run.communicate()
            if run.returncode:
                sys.exit(run.returncode)
