"""What snapshots cost the training loop, and how many steps a kill still loses.

docs/benchmarks.md gives the method.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.jobs import env, eventually, manifest
from tests.pytorch import hosts
from tests.runtime import launcher

MEASURES = ("hold", "lost")
HOST = ["-m", "benchmarks._snapshots_host"]
MEGABYTES, KILLS = (100, 1000), 20


def main(*measures):
    frameworks = {"jax": (sys.executable, 2), "torch": (str(hosts.PYTHON), 1)}
    if obstacle := hosts.obstacle_to_torch():
        print(f"PyTorch is not run: {obstacle}\n")
        del frameworks["torch"]
    for measure in measures or MEASURES:
        {"hold": hold, "lost": lost}[measure](frameworks)
        print()


def hold(frameworks):
    print("| Framework | Hosts | MB on each | Plain copy ms | `save` ms | Ratio | ", end="")
    print("Until safe ms | Memory MB |\n|---|---|---|---|---|---|---|---|")
    cpu = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "2"}
    for name, (python, most) in frameworks.items():
        for count in sorted({1, most}):
            for size in MEGABYTES:
                with tempfile.TemporaryDirectory() as folder:
                    arguments = [*HOST, name, "hold", size, folder]
                    results = launcher.run(arguments, count, 2, python=python, environment=cpu)
                turns = np.concatenate([host["turns"] for host in results])
                copy, save, safe = 1000 * np.median(turns, axis=0)
                ratio = np.median(turns[:, 1] / turns[:, 0])
                cells = [name, count, size, f"{copy:.1f}", f"{save:.1f}", f"{ratio:.2f}"]
                cells += [f"{safe:.0f}", f"{results[0]['memory'] / 1e6:.0f}"]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


def lost(frameworks):
    print("| Framework | Hosts | Killed | Kills | Most steps lost | Mean | ", end="")
    print("Mean steps in the attempt |\n|---|---|---|---|---|---|---|")
    for name, (python, count) in frameworks.items():
        victims = ["a process", "a whole host"][:count]
        with tempfile.TemporaryDirectory() as folder:
            losses = kill_again_and_again(Path(folder), [python, *HOST, name], count, victims)
        for victim, steps in losses.items():
            with_them, without = np.transpose(steps)
            cells = [name, count, victim, len(steps), max(with_them)]
            cells += [f"{with_them.mean():.2f}", f"{without.mean():.0f}"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def kill_again_and_again(folder, command, count, victims):
    """By victim, for each kill: the finished steps that were redone, and all of that attempt's."""
    chance, kills = random.Random(0), victims * KILLS
    job = manifest(
        hosts=count,
        devicesPerHost=2,
        command=[*command, "train", "20", str(folder)],
        env=env(PYTHONPATH=str(launcher.ROOT)),
        restart={"maxRestarts": len(kills)},
    )
    (folder / "job.yaml").write_text(json.dumps(job))

    def finished(attempt, host):
        """For each step: its number, the process and its supervisor."""
        path = folder / f"steps.{attempt}.{host}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [[*map(int, line.split())] for line in lines]

    def under_way(attempt, host):
        def probe():
            assert run.poll() is None, (folder / "log").read_text()
            return finished(attempt, host)[5:]

        return eventually(probe)

    with (folder / "log").open("w") as log:
        spmdjob = [sys.executable, "-m", "spmdjob", "run", "job.yaml", "--local"]
        with subprocess.Popen(spmdjob, cwd=folder, stdout=log, stderr=log) as run:
            try:
                for attempt, victim in enumerate(kills):
                    _, process, supervisor = under_way(attempt, chance.randrange(count))[0]
                    time.sleep(chance.uniform(1, 2))
                    for pid in [process] if victim == "a process" else [process, supervisor]:
                        os.kill(pid, signal.SIGKILL)
                under_way(len(kills), 0)
            finally:
                run.terminate()
    losses = {victim: [] for victim in victims}
    for attempt, victim in enumerate(kills):
        reached = 1 + max(finished(attempt, host)[-1][0] for host in range(count))
        starts = (finished(each, 0)[0][0] for each in (attempt + 1, attempt))
        losses[victim].append([reached - start for start in starts])
    return losses
