"""The hosts are safe to have on a machine that does other work."""

import subprocess
import sys
from pathlib import Path

import pytest

from spmd_supervisor.command import processes
from tests.jobs import eventually, is_alive
from tests.testcluster.commands import run
from tests.testcluster.layout import ROOT


@pytest.mark.usefixtures("make_rig")
def test_hosts_have_no_way_out_and_leave_nothing_when_their_maker_is_killed():
    interfaces = run("ip", "-brief", "link")
    stays = "ssh vm0 'ip route show default; echo '$SHARED'; exec sleep 10000'"
    command = [sys.executable, "-m", "tests.sshhosts", "1", "--", "sh", "-c"]
    with subprocess.Popen(
        [*command, f"ip route show default; {stays}"], cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as maker:
        try:
            first = next(line for line in maker.stdout if not line.startswith("Installing"))
            shared = Path(first.strip())
            assert shared.is_dir()
            assert run("ip", "-brief", "link") == interfaces
            everything = processes.descendants(maker.pid, processes.parents())
            assert len(everything) > 10
        finally:
            maker.kill()
    eventually(lambda: not any(map(is_alive, everything)) and not shared.parent.exists())
