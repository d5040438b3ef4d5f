"""Snapshots of a PyTorch state that is split over two hosts."""

import pytest

from tests.pytorch import hosts

pytestmark = pytest.mark.skipif(hosts.obstacle() is not None, reason=str(hosts.obstacle()))


def test_hosts_resume_from_their_own_or_a_peers_memory_with_the_weights_and_seeds(tmp_path):
    for host in hosts.run(["-m", "tests.pytorch.programs.snapshots", tmp_path], "v4-16"):
        assert host["resumes"][1:] == [
            ["Snapshot", 2, ""],
            ["PeerSnapshot", 4, ""],
            ["Snapshot", 6, ""],
            ["Nothing", 0, "no host holds a snapshot"],
        ]
        assert host["weights"] == host["unbroken"] == host["on_another_mesh"]
