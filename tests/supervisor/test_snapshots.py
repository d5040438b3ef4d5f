"""The memory that a supervisor lends for snapshots."""

from spmd_supervisor.protocol import wire
from tests.jobs import script

COUNT = """
    folder, _, first, *_ = os.environ["SPMD_SNAPSHOT_MEMORY"].split()
    with open(f"{folder}/{first}", "r+") as memory:
        held = memory.read()
        memory.write(f"{host}@{attempt},")
    say("holds", repr(held), os.environ.get("SPMD_DISTRUST_SNAPSHOTS"))
"""


def test_each_process_finds_its_own_memory_again_unless_it_is_distrusted(supervise):
    host = supervise(script(COUNT), processes=2)
    for attempt in range(3):
        host.order(wire.RUN, attempt, distrust_snapshots=attempt == 2)
        assert host.report(attempt=attempt, state=wire.IDLE).succeeded, host.log()
    seen = [line.partition("holds ")[2] for line in host.log().splitlines() if "holds" in line]
    assert sorted(seen) == ["'' 1", "'' 1", "'' None", "'' None", "'0@0,' None", "'1@0,' None"]
