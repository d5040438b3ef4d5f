"""What it costs PyTorch/XLA to feed a batch on four hosts, against `MpDeviceLoader`.

The hosts are a v5e-16's, on the tests' plugin, where a transfer is a copy in memory. The methods
take turns, so that a change in the machine's load falls on all of them alike.
"""

import numpy as np

from tests.pytorch import hosts

BASELINE = "`MpDeviceLoader`, whole batch on every host"


def main():
    if obstacle := hosts.obstacle():
        print(f"Not run: {obstacle}")
        return
    results = hosts.run(["-m", "benchmarks._feeding_torch_host"], "v5e-16")
    print("| Case | Method | Rows read | CPU ms | To whole batch | Wall ms | To whole batch |")
    print("|---|---|---|---|---|---|---|")
    for case, methods in results[0].items():
        turns = {name: np.mean([host[case][name] for host in results], axis=0) for name in methods}
        for name, samples in turns.items():
            rows, cpu, wall = np.median(samples, axis=0)
            _, less_cpu, less_wall = np.median(samples / turns[BASELINE], axis=0)
            print(
                f"| {case} | {name} | {rows:.0f} | {1000 * cpu:.2f} | {less_cpu:.2f} "
                f"| {1000 * wall:.2f} | {less_wall:.2f} |"
            )
