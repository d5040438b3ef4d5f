"""What `--tpu-vm` gives to ssh logs in to a real sshd, and only if its host key is known."""

import sys

from tests.gcloud import Gcloud
from tests.sshhosts.host import USER

LOG_IN = """
import os
from spmdjob.ssh.naming.tpu_vms import describe
[vm] = describe(["vm"])
os.execvp("ssh", ["ssh", "-oBatchMode=yes", *vm.options, "--", vm.destination, "echo $USER"])
"""


def test_the_users_keys_and_gclouds_both_work_and_no_other_host_key_does(make_rig, tmp_path):
    rig = make_rig(1)
    [host], laptop = rig.hosts, rig.laptop
    folder = laptop.home / ".ssh"
    (folder / "config").write_text("")
    gcloud = Gcloud(tmp_path / "gcloud")
    node = gcloud.add("vm", [(host.address, host.laptop_address)])
    gcloud.set(metadata={"my-project": {"enable-oslogin": "TRUE"}}, accounts=[{"username": USER}])
    path = gcloud.path("ssh")

    def log_in():
        done = laptop.run("env", f"PATH={path}", sys.executable, "-c", LOG_IN)
        return done.stdout.strip() or done.stderr

    (folder / "google_compute_engine").write_text("a key that the host does not take")
    assert log_in() == USER
    (folder / "id_ed25519").rename(folder / "google_compute_engine")
    assert log_in() == USER

    laptop.forget_host_key(host)
    assert "Host key verification failed" in log_in()
    gcloud.record_host_key(laptop.home, node, 0, host.public_key)
    assert log_in() == USER

    host.change_host_key()
    assert "HOST IDENTIFICATION HAS CHANGED" in log_in()
    gcloud.record_host_key(laptop.home, node, 0, host.public_key)
    assert log_in() == USER
