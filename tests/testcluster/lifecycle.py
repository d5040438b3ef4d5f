"""Bringing the cluster up, with the chart installed, and taking it down."""

import shlex
import shutil
import time

from tests.testcluster import cgroups, image_store, images, machine
from tests.testcluster.commands import (
    CommandFailed,
    daemon_pid,
    flags,
    kill_daemon,
    module,
    namespace_init,
    run,
    start_daemon,
)
from tests.testcluster.control_plane import READY
from tests.testcluster.layout import LAST_LOGS, LOGS, ROOT, RUN, SHARED, STATE, environment

OPERATOR_NAMESPACE = "spmdjob-system"


def is_up():
    return daemon_pid("cluster") is not None


def up():
    down()
    machine.install()
    images.build()
    print("Starting the cluster", flush=True)
    LOGS.mkdir(parents=True)
    try:
        SHARED.mkdir()
        image_store.fill()
        cgroups.create()
        _start()
        install_chart()
    except BaseException:
        down()
        print(f"The cluster did not start. Its logs are in {LAST_LOGS}")
        raise


def _start():
    isolate = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]
    settings = [f"{name}={value}" for name, value in environment().items()]
    clean = ["env", "--ignore-environment", f"HOME={STATE}", *settings]
    process = start_daemon("cluster", *isolate, *clean, "tini", "--", *module(".control_plane"))
    while not READY.exists():
        if process.poll() is not None:
            raise CommandFailed((LOGS / "cluster").read_text())
        time.sleep(0.1)
    init = namespace_init("cluster")
    RUN.write_text(f"""#!/bin/sh
# Runs a command inside the test cluster, with kubectl, helm and spmdjob on its PATH.
if ! grep -qs testcluster /proc/{init}/cmdline; then
  echo "The test cluster is not running. Start it with: make cluster-up" >&2
  exit 1
fi
exec env {shlex.join(settings)} nsenter --target {init} --net --pid --mount --uts --wd="$PWD" "$@"
""")
    RUN.chmod(0o755)


def install_chart(*options):
    repository, tag = images.OPERATOR.split(":")
    settings = flags(
        namespace=OPERATOR_NAMESPACE,
        set=f"image.repository={repository},image.tag={tag},placement.patienceSeconds=15",
        timeout="3m",
    )
    install = ["helm", "upgrade", "--install", "--create-namespace", "--wait"]
    run(RUN, *install, "spmdjob", ROOT / "charts" / "spmdjob", *settings, *options)


def down():
    if not STATE.exists():
        return
    kill_daemon("cluster")
    kill_daemon("import")
    cgroups.remove()
    if LOGS.exists():
        shutil.rmtree(LAST_LOGS, ignore_errors=True)
        shutil.move(LOGS, LAST_LOGS)
    run("rm", "-rf", "--one-file-system", STATE)
