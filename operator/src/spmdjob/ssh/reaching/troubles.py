"""Says what `ssh` has failed at, and the fix. No I/O."""

import re
import shlex
from dataclasses import dataclass

from spmdjob.ssh.naming.machine import Machine

_SSH_FAILED, _NOT_RUNNABLE = 255, (126, 127)
# sshd drops some connections when many arrive at once, as they do at a jump host.
_CROWDED = re.compile(r"(kex|ssh)_exchange_identification")
_NETWORK = re.compile(
    r"Could not resolve hostname|connect to host .* port|timed out|open failed: |No route to host"
)


@dataclass(frozen=True)
class Trouble:
    what: str
    fix: str = ""
    # Trying again at once may well work.
    passing: bool = False
    # Many more tries could get the user's address banned.
    rejected: bool = False

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.what, self.fix]))


def of_ssh(machine: Machine, python: str, code: int | None, stderr: str) -> Trouble:
    """For an `ssh` that never reached Python. `code` is None if it had not ended."""
    login = machine.login or shlex.join(["ssh", *machine.options, machine.destination])
    # A login's own output may say anything, and comes first.
    lines = [line.strip() for line in stderr.splitlines() if line.strip()][-4:]
    last, ending = (lines[-1] if lines else "")[:200].rstrip("."), "\n".join(lines)
    if code in _NOT_RUNNABLE:
        fix = "install Python 3.9 or later, or give its path with --python"
        return Trouble(f"it cannot run {python} ({last})", fix)
    if code is not None and code != _SSH_FAILED:
        fix = f"make `{login} {shlex.quote(python)} -V` work"
        return Trouble(f"the login ended with code {code} ({last or 'no message'})", fix)
    if "Host key verification failed" in ending:
        if "HAS CHANGED" in stderr:
            fix = f"if the machine was made anew, `{login}` tells how to remove the old key"
            return Trouble("its host key has changed", fix, rejected=True)
        fix = f"run `{login}` once, and check the key's fingerprint"
        return Trouble("its host key is not known", fix, rejected=True)
    if re.search(r"Permission denied \(|Too many authentication failures", ending):
        fix = f"make `{login}` work without a prompt, with ssh-copy-id or ssh-add"
        return Trouble(f"it refuses your key ({last})", fix, rejected=True)
    if found := next((line for line in lines if _NETWORK.search(line)), None):
        return Trouble(found[:200], f"check that it is up, and that `{login}` reaches it")
    if code is None:
        fix = f"check that `{login} true` returns, and that no shell start-up file reads its input"
        return Trouble("the login has not finished", fix)
    return Trouble(
        "; ".join(line.rstrip(".") for line in lines[-3:])[:300] or "ssh has failed",
        f"try `{login}`",
        passing=bool(_CROWDED.search(ending)),
    )
