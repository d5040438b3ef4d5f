"""A computer made of namespaces. It lasts until the process that made it lets go, or dies."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.sshhosts.needs import SYSTEM_PATH

_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
# The shell is PID 1, and reaps orphans while it waits. With it, everything inside ends.
_HOLD = "\nip link set lo up\necho up\ncat >/dev/null"
_LIBC = ctypes.CDLL(None, use_errno=True)


class Process(NamedTuple):
    pid: int  # as the test sees it, for os.kill
    command: str


class Namespaces:
    def __init__(self, script, *, inside=None, wrapper=(), **variables):
        """Run a shell script, with these variables, as the first process of new namespaces."""
        self._started = []
        self._holder = subprocess.Popen(
            [*wrapper, *(inside.enter if inside else []), *_UNSHARE, "sh", "-ec", script + _HOLD],
            env={"PATH": SYSTEM_PATH} | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        if self._holder.stdout.readline() != b"up\n":
            self.close()
            raise RuntimeError("the namespaces could not be set up: see standard error")
        self.pid = self._holder.pid
        while _pid_namespace(self.pid) == _pid_namespace("self"):
            self.pid = int(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text())
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--ipc"]

    def path(self, path):
        return Path(f"/proc/{self.pid}/root{path}")

    def start(self, *command, cwd="/", user=0, **options):
        """The Popen is of the command itself, so it takes signals and gives its own exit code."""
        identity = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        words = [*self.enter, *(identity if user else []), "env", f"--chdir={cwd}", *command]
        try:
            _have_children_in(self.pid)
            process = subprocess.Popen(
                [str(word) for word in words], **{"stdin": subprocess.DEVNULL} | options
            )
        finally:
            _have_children_in("self")
        self._started.append(process)
        return process

    def processes(self, user=0):
        found, ours = [], _pid_namespace(self.pid)
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                if _pid_namespace(folder.name) != ours:
                    continue
                is_users = f"\nUid:\t{user}\t".encode() in (folder / "status").read_bytes()
                command = os.fsdecode((folder / "cmdline").read_bytes()).replace("\0", " ")
                if is_users and command:
                    found.append(Process(int(folder.name), command.strip()))
        return found

    def close(self):
        self._holder.stdin.close()
        self._holder.stdout.close()
        # A PID namespace ends only when all in it have been reaped, and these are our children.
        for process in self._started:
            process.wait()
        self._holder.wait()


def finish(process):
    output, errors = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


CAPTURE = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def _pid_namespace(pid):
    return os.readlink(f"/proc/{pid}/ns/pid")


def _have_children_in(pid):
    """`nsenter --pid` would stand between the test and its command. os.setns needs Python 3.12."""
    with open(f"/proc/{pid}/ns/pid") as namespace:
        if _LIBC.setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "setns failed")
