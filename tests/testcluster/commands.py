"""Running commands, waiting for conditions, and the cluster's long-lived programs."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.testcluster.layout import LOGS, ROOT, STATE


class CommandFailed(Exception):
    pass


def run(*command, **options):
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if result.returncode:
        raise CommandFailed(f"{' '.join(words)}\n{result.stdout}{result.stderr}")
    return result.stdout


def retry(*command, seconds=180):
    """Run a command until it succeeds."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return run(*command)
        except CommandFailed:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.3)


def flags(**values):
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


def module(name, *arguments):
    return [sys.executable, "-m", f"tests.testcluster{name}", *arguments]


def _record(name):
    return STATE / "daemons" / f"{name}.json"


def start_daemon(name, *command):
    """Start a program, or with no command start it again. Its output goes to logs/NAME."""
    words = [str(word) for word in command] or json.loads(_record(name).read_text())["command"]
    with (LOGS / name).open("ab") as log:
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=ROOT,
            start_new_session=True,
        )
    _record(name).parent.mkdir(exist_ok=True)
    record = {"command": words, "pid": process.pid, "started": _start_time(process.pid)}
    _record(name).write_text(json.dumps(record))
    return process


def daemon_pid(name):
    """The program's pid while it runs. The start time tells it from a later owner of the pid."""
    if not _record(name).exists():
        return None
    record = json.loads(_record(name).read_text())
    return record["pid"] if _start_time(record["pid"]) == record["started"] else None


def _start_time(pid):
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == "Z" else fields[19]


def namespace_init(name):
    """PID 1 of the namespace that the program made, or None if it has no child."""
    pid = daemon_pid(name)
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split() if pid else []
    return int(children[0]) if children else None


def kill_daemon(name):
    """Like pulling the plug. `unshare` ends only after all in its namespace have."""
    if pid := namespace_init(name) or daemon_pid(name):
        os.kill(pid, signal.SIGKILL)
    while daemon_pid(name):
        time.sleep(0.05)
