"""The operator's process. The chart gives it its settings."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys

from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.config.config_exception import ConfigException
from kubernetes.aio.config.incluster_config import load_incluster_config

from spmdjob.api_server import Api
from spmdjob.cluster.leader import Leader, Settings
from spmdjob.cluster.lease import Lease, LeaseLost
from spmdjob.cluster.monitoring import logs, metrics
from spmdjob.cluster.monitoring.probes import serve_probes
from spmdjob.pods.scheduling import Site

_log = logging.getLogger("spmdjob.cluster")


def main() -> int:
    parser = argparse.ArgumentParser("python -m spmdjob.cluster", description=__doc__)
    parser.add_argument("--namespace", required=True, help="where the Lease and the key are kept")
    parser.add_argument("--name", required=True, help="the Lease's name; the key's is NAME-key")
    parser.add_argument("--image", required=True, help="the image that supplies the supervisor")
    parser.add_argument("--image-pull-policy", default="IfNotPresent")
    parser.add_argument("--watch", action="append", default=[], help="a namespace; default: all")
    parser.add_argument("--pool-label", required=True, help="the node label that names a slice")
    parser.add_argument("--placement-seconds", type=float, required=True)
    parser.add_argument("--log-level", default="INFO")
    parser.add_argument("--log-format", choices=logs.FORMATS, default="text")
    options = parser.parse_args()
    logs.configure(options.log_format, options.log_level)

    configuration = Configuration()
    try:
        load_incluster_config(client_configuration=configuration)  # type: ignore[no-untyped-call]
    except ConfigException as error:
        parser.exit(2, f"The operator runs in a pod, as the Helm chart installs it: {error}\n")
    return asyncio.run(_operate(configuration, options))


async def _operate(configuration: Configuration, options: argparse.Namespace) -> int:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    site = Site(options.image, options.image_pull_policy, options.pool_label, not options.watch)
    key_name = f"{options.name}-key"
    settings = Settings(site, options.namespace, key_name, options.watch, options.placement_seconds)
    leader: Leader | None = None
    api, lease_api = (Api(configuration, on_response=metrics.count_response) for _ in range(2))
    lease = Lease(lease_api, options.namespace, options.name, socket.gethostname())
    async with (
        contextlib.aclosing(api),
        contextlib.aclosing(lease),
        contextlib.AsyncExitStack() as stack,
    ):
        probes = serve_probes(
            ready=lambda: leader.unready() if leader else [lease.problem],
            live=lambda: leader.dead() if leader else [],
        )
        await stack.enter_async_context(probes)
        _log.info("waiting for the Lease")
        acquiring = asyncio.create_task(lease.acquire())
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait([acquiring, stopping], return_when=asyncio.FIRST_COMPLETED)
        if acquiring.cancel():
            return 0
        acquiring.result()
        _log.info("leading")
        metrics.LEADER.set(1)
        leader = Leader(api, settings)
        lease.keep(on_loss=_exit)
        try:
            await leader.run(stop)
        finally:
            await lease.release()
    return 0


def _exit(error: Exception) -> None:
    # At once, with no clean-up: another replica may be about to act.
    _log.error("exiting: %s", error, exc_info=None if isinstance(error, LeaseLost) else error)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main())
