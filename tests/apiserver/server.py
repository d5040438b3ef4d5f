"""A real etcd and API server, with no controllers, no scheduler and no kubelets.

They run in network and PID namespaces of their own, and are reached through a socket file. This
module is the first program in there, and everything ends when its input closes.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

from tests.testcluster.commands import flags, run
from tests.testcluster.layout import ROOT, TOOLS

# The administrator is never throttled. The operator can be.
ADMIN, OPERATOR = "admin", "operator"
_ETCD, _PORT = "http://127.0.0.1:2379", 6443
_SET_FLAGS, _UP = 0x8914, 1
_AS_ROOT = ["--user", "--map-root-user"] if os.geteuid() else []
ISOLATE = ["unshare", *_AS_ROOT, "--net", "--pid", "--fork", "--kill-child"]


@contextlib.contextmanager
def running(folder):
    """Gives the socket file's path. The server will answer there soon."""
    command = [*ISOLATE, sys.executable, "-m", __name__, folder]
    pipe = subprocess.PIPE
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=log) as process,
    ):
        assert process.stdout.readline(), (folder / "log").read_text()
        yield folder / "socket"


async def relay(one, other):
    """Pass bytes both ways between two (reader, writer) pairs, until either closes."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()

    await asyncio.gather(copy(one[0], other[1]), copy(other[0], one[1]))


def _start_programs():
    with socket.socket() as probe:  # As `ip link set lo up`, which a new machine may lack.
        fcntl.ioctl(probe, _SET_FLAGS, struct.pack("16sh14x", b"lo", _UP))
    run("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", "accounts.key")
    Path("tokens").write_text(f"{ADMIN},{ADMIN},1,system:masters\n{OPERATOR},{OPERATOR},2\n")
    etcd = flags(
        listen_client_urls=_ETCD,
        advertise_client_urls=_ETCD,
        listen_peer_urls="http://127.0.0.1:2380",
        unsafe_no_fsync="true",
        logger="zap",
    )
    server = flags(
        etcd_servers=_ETCD,
        bind_address="127.0.0.1",
        advertise_address="127.0.0.1",
        endpoint_reconciler_type="none",
        secure_port=_PORT,
        cert_dir=".",
        token_auth_file="tokens",
        service_cluster_ip_range="10.96.0.0/16",
        service_account_issuer="test",
        service_account_key_file="accounts.key",
        service_account_signing_key_file="accounts.key",
        # Only the controller manager would make each namespace's account.
        disable_admission_plugins="ServiceAccount",
        # So that a watch of pods that falls a few seconds behind is refused with 410.
        watch_cache_sizes="pods#0",
        etcd_compaction_interval="1s",
    )
    for program, options in (("etcd", etcd), ("kube-apiserver", server)):
        subprocess.Popen([TOOLS / "bin" / program, *options], stdout=sys.stderr)


async def _serve():
    async def connect(*client):
        try:
            await relay(client, await asyncio.open_connection("127.0.0.1", _PORT))
        except OSError:
            client[1].close()

    await asyncio.start_unix_server(connect, "socket")
    print("listening", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    _start_programs()
    asyncio.run(_serve())
