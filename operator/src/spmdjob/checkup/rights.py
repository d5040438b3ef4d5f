"""The rights that the verbs need in a namespace. examples/ci/rbac.yaml grants all but the last."""

import shlex
from collections.abc import Collection, Iterator
from typing import NamedTuple

from spmdjob.api.base import GROUP, PLURAL
from spmdjob.api.revision import digest
from spmdjob.checkup.finding import Finding, Result


class Right(NamedTuple):
    verb: str
    resource: str
    group: str = ""
    subresource: str = ""

    @property
    def target(self) -> str:
        """As kubectl spells it."""
        kind = ".".join(filter(None, [self.resource, self.group]))
        return "/".join(filter(None, [kind, self.subresource]))


class _Use(NamedTuple):
    role: str
    purpose: str
    rights: tuple[Right, ...]
    if_lacking: Result = Result.NOTE


_VERBS = ("create", "get", "list", "watch", "patch", "delete")
FOR_JOBS = tuple(Right(verb, PLURAL, GROUP) for verb in _VERBS)
_FOR_LOGS = (Right("list", "pods"), Right("watch", "pods"), Right("get", "pods", "", "log"))
_FOR_EXEC = tuple(Right(verb, "pods", "", "exec") for verb in ("get", "create"))
_USES = (
    _Use("jobs", "run jobs", FOR_JOBS, Result.GAP),
    _Use("logs", "see hosts' output", _FOR_LOGS),
    _Use("code", "send --code", (Right("create", "secrets"),)),
    _Use("exec", "use exec and stacks", _FOR_EXEC),
)
# No verb needs it, but it lets the job's pod be tried on the cluster's admission rules.
TO_TRY_A_POD = Right("create", "pods")
ASKED = (*(right for use in _USES for right in use.rights), TO_TRY_A_POD)


def rights(user: str, namespace: str, granted: Collection[Right]) -> Iterator[Finding]:
    if able := [use.purpose for use in _USES if all(right in granted for right in use.rights)]:
        yield Finding("rights", Result.OK, f"in {namespace}, {user} may {', '.join(able)}")
    for use in _USES:
        if lacking := [right for right in use.rights if right not in granted]:
            names = ", ".join(f"{right.verb} {right.target}" for right in lacking)
            message = f"to {use.purpose} in {namespace}, {user} lacks: {names}"
            yield Finding("rights", use.if_lacking, message, _granting(use, user, namespace))


def _granting(use: _Use, user: str, namespace: str) -> str:
    role = f"spmdjob-{use.role}-{digest(user)[:6]}"  # Another user may have been given one.
    kubectl = ["kubectl", "-n", namespace, "create"]
    verbs = ",".join(dict.fromkeys(right.verb for right in use.rights))
    targets = ",".join(dict.fromkeys(right.target for right in use.rights))
    commands = [
        [*kubectl, "role", role, f"--verb={verbs}", f"--resource={targets}"],
        [*kubectl, "rolebinding", role, f"--role={role}", f"--user={user}"],
    ]
    return "\n  ".join(["An administrator can grant that:", *map(shlex.join, commands)])
