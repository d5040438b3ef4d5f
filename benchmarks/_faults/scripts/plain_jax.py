"""A JAX loop of one collective, which uses nothing of ours."""

import marks

# isort: split
import itertools
import os
import time

import jax
from jax.experimental import multihost_utils

marks.reached("imported")
address = os.environ["JAX_COORDINATOR_ADDRESS"]
jax.distributed.initialize(address, marks.HOSTS, marks.HOST, cluster_detection_method="deactivate")
jax.devices()
marks.reached("joined")
marks.reached("restored")
# By the clock, as if it resumed: an attempt that gets no further is met with a back-off.
for step in itertools.count(int(time.time() * 1000)):
    multihost_utils.process_allgather(0)
    marks.stepped(step)
    print("step", step, flush=True)
    marks.wait_for_the_devices(step)
