"""Which processes have their profiler's traces renamed, and to what."""

import pytest

from spmd_supervisor.command.environment import prepare
from spmd_supervisor.protocol.notes import TRACE_NAME_VARIABLE
from spmd_supervisor.protocol.setup import Setup


@pytest.mark.parametrize(
    ("setup", "processes", "name"),
    [
        (Setup(2), 8, None),
        (Setup(2, listen_fd=3), 1, None),
        (Setup(2, listen_fd=3), 8, "lm-1-2"),
        (Setup(2, processes=2), 16, "lm-1-2-1"),
    ],
    ids=["a pod", "one local host", "local hosts", "two processes in a pod"],
)
def test_only_a_process_that_shares_its_machine_gets_a_name(setup, processes, name):
    given = {"SPMD_JOB": "lm", "SPMD_SLICE_ID": "1", "SPMD_HOST_ID": "2"}
    given["SPMD_NUM_PROCESSES"] = str(processes)
    _, env = prepare(setup, ["python"], given, {}, index=setup.processes - 1)
    assert env.get(TRACE_NAME_VARIABLE) == name
