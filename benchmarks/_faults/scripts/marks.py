"""Lies beside each script. It notes when things happen, and makes the last host fail on request."""

import json
import os
import time

HOST, HOSTS = int(os.environ["JOB_COMPLETION_INDEX"]), int(os.environ["JAX_NUM_PROCESSES"])
_WAIT, _WORK = float(os.environ.get("STEP_WAIT", 0.1)), int(os.environ.get("STEP_WORK", 0))
_start = {"first_line": time.time()}


def reached(stage):
    _start[stage] = time.time()


def stepped(step):
    if "stepped" not in _start:
        reached("stepped")
        _note("start", born=_born(), pid=os.getpid(), step=step, **_start)
    _note("step", step=step, time=time.time())


def wait_for_the_devices(step):
    """As a host does for its accelerator, in the step after `step`. Faults come half-way."""
    sum(range(_WORK))
    time.sleep(_WAIT / 2)
    if HOST == HOSTS - 1 and os.path.exists("fault"):
        with open("fault") as file:
            kind, after = json.load(file)
        if step >= after:
            os.remove("fault")
            _note("fault", step=step, time=time.time())
            if kind == "Crash":
                os._exit(1)
            raise RuntimeError("the benchmark asked for this")
    time.sleep(_WAIT / 2)


def _born():
    with open("/proc/self/stat") as file:
        ticks = int(file.read().rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def _note(kind, **fields):
    with open(f"{kind}.{HOST}", "a") as file:
        file.write(json.dumps(fields) + "\n")
