"""The workers of the TPU VMs that `--tpu-vm` names, reached as gcloud's own ssh reaches them.

Nothing here changes the cloud or the user's files. The options only add to the user's ssh
configuration, and never say how strictly to check a host key.
"""

import functools
import getpass
import ipaddress
import json
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from spmdjob.errors import ClusterError, Invalid, SPMDJobError
from spmdjob.ssh.naming.machine import Machine
from spmdjob.ssh.naming.settings import ssh_settings

TIMEOUT_SECONDS = 60.0
# Each gcloud is a large Python process.
_AT_ONCE = 16

_USER = r"\w[\w.+-]*"
_ZONE = r"(?P<zone>[a-z][a-z-]*\d+-[a-z]\w*)"
_FULL = rf"projects/(?P<project>\w[\w.:-]*)/locations/{_ZONE}/nodes/(?P<name>\w[\w-]*)"
_SHORT = rf"({_ZONE}/)?(?P<name>\w[\w-]*)"

_MISTAKES = {
    r"\[zone\]": "gcloud has no zone: write ZONE/NAME, or `gcloud config set compute/zone ZONE`",
    r"\[project\]": "gcloud has no project: run `gcloud config set project PROJECT`",
    "^NOT_FOUND": "{said}. Check the name with `gcloud compute tpus tpu-vm list --zone=ZONE`",
    "^INVALID_ARGUMENT": "{said}. Check the name, zone and project",
    "not TPU VM": "it is a TPU Node, which has no ssh: create a TPU VM",
}
_FIXES = {
    "CREATING STARTING RESTARTING REIMAGING REPAIRING UNHIDING": "try again when it is READY",
    "STOPPED STOPPING": "start it with `gcloud compute tpus tpu-vm start {vm}`",
    "PREEMPTED TERMINATED": "run `gcloud compute tpus tpu-vm delete {vm}`, and create another",
    "DELETING": "create another",
}

_Answer = subprocess.CompletedProcess[str] | None


class _Vm(NamedTuple):
    name: str
    zone: str | None = None
    project: str | None = None
    user: str | None = None

    @property
    def project_flag(self) -> str:
        return f" --project={self.project}" if self.project else ""

    @property
    def arguments(self) -> str:
        return self.name + (f" --zone={self.zone}" if self.zone else "") + self.project_flag

    @property
    def question(self) -> str:
        return f"compute tpus tpu-vm describe {self.arguments}"

    @property
    def project_question(self) -> str:
        return f"compute project-info describe{self.project_flag}"


class _Node(NamedTuple):
    vm: _Vm
    id: str
    accelerator: str | None
    # For each worker, its internal address and then any external one.
    workers: list[tuple[str, ...]]
    os_login: bool


def describe(names: Sequence[str]) -> list[Machine]:
    """Each VM's workers in order. One error names every VM that cannot be used."""
    names = [name.strip() for value in names for name in value.split(",")]
    vms = [_parse(name) for name in names]
    for program, package in {"gcloud": "the Google Cloud CLI", "ssh": "OpenSSH's client"}.items():
        if not shutil.which(program):
            raise Invalid(f"--tpu-vm needs {program}, which is not on PATH: install {package}")
    answers = _ask([vm.question for vm in vms] + [vm.project_question for vm in vms])
    nodes: dict[_Vm, _Node] = {}
    faults: dict[tuple[type[SPMDJobError], str], list[str]] = {}
    for name, vm in zip(names, vms, strict=True):
        try:
            node = _node(vm, answers)
            if nodes.setdefault(node.vm._replace(user=None), node) is not node:
                raise Invalid("it is named twice: give each slice a TPU VM of its own")
        except SPMDJobError as error:
            faults.setdefault((type(error), str(error)), []).append(name)
    if faults:
        lines = (f"--tpu-vm {','.join(those)}: {fault}" for (_, fault), those in faults.items())
        raise (Invalid if Invalid in dict(faults.keys()) else ClusterError)("\n".join(lines))

    cloud_user = functools.cache(_os_login_user)
    return [
        _machine(node, index, _label(vm, list(nodes)), cloud_user)
        for vm, node in nodes.items()
        for index in range(len(node.workers))
    ]


def _parse(text: str) -> _Vm:
    for form in (_SHORT, _FULL):
        if found := re.fullmatch(rf"((?P<user>{_USER})@)?{form}", text, re.ASCII):
            return _Vm(**found.groupdict())
    raise Invalid(
        f"--tpu-vm {text!r} is not a TPU VM's name: write NAME, ZONE/NAME (as in "
        "europe-west4-a/vm1) or projects/PROJECT/locations/ZONE/nodes/NAME"
    )


def _ask(questions: Iterable[str]) -> dict[str, _Answer]:
    """What gcloud says to each, or None if it takes too long."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        unique = list(dict.fromkeys(questions))
        return dict(zip(unique, pool.map(_gcloud, unique), strict=True))


def _gcloud(question: str) -> _Answer:
    # No word of a question has a space. --quiet takes each prompt's default, which changes nothing.
    command = ["gcloud", *question.split(), "--format=json", "--quiet"]
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return None
    except OSError as error:
        raise Invalid(f"cannot run gcloud: {error.strerror}. Install it again") from None


def _read(question: str, answers: dict[str, _Answer]) -> dict[str, Any]:
    by_hand = f"run `gcloud {question} --format=json` to see why"
    if (answer := answers[question]) is None:
        raise ClusterError(f"gcloud did not answer in {TIMEOUT_SECONDS:g} s: {by_hand}")
    if answer.returncode == 0:
        with suppress(ValueError):
            if isinstance(document := json.loads(answer.stdout), dict):
                return document
        raise ClusterError(f"gcloud printed {answer.stdout[:80]!r}, not a JSON object: {by_hand}")
    # Warnings come before the error, and advice for gcloud's own command line after it.
    error = re.split(r"(?m)^ERROR: (?:\(gcloud\S*\) )?", answer.stderr)[-1].strip()
    said = error.partition("\n")[0].rstrip(".")
    if re.search("gcloud auth login|^UNAUTHENTICATED", error):
        raise ClusterError(f"gcloud is not logged in ({said}): run `gcloud auth login`")
    for pattern, mistake in _MISTAKES.items():
        if re.search(pattern, error):
            raise Invalid(mistake.format(said=said))
    raise ClusterError(f"gcloud failed ({said or f'exit {answer.returncode}'}): {by_hand}")


def _node(asked: _Vm, answers: dict[str, _Answer]) -> _Node:
    node = _read(asked.question, answers)
    try:
        if not (found := re.fullmatch(_FULL, node["name"], re.ASCII)):
            raise ValueError(node["name"])
        vm = _Vm(**found.groupdict(), user=asked.user)
        if (state := node.get("state", "STATE_UNSPECIFIED")) != "READY":
            fixes = (fix for states, fix in _FIXES.items() if state in states.split())
            fix = next(fixes, "see `gcloud compute tpus tpu-vm describe {vm}`")
            health = f" ({node['healthDescription']})" if node.get("healthDescription") else ""
            raise ClusterError(f"it is {state}{health}, not READY: {fix.format(vm=vm.arguments)}")
        # A worker has an endpoint on each of the VM's networks, and the first is the primary one.
        endpoints = node["networkEndpoints"][:: len(node.get("networkConfigs", ())) or 1]
        pairs = [(e["ipAddress"], e.get("accessConfig", {}).get("externalIp")) for e in endpoints]
        workers = [tuple(str(ipaddress.ip_address(a)) for a in pair if a) for pair in pairs]
        if not workers or not all(workers):
            raise ValueError("a worker has no address")
        os_login = node.get("metadata", {}).get("enable-oslogin")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ClusterError(
            f"gcloud's description is not as expected ({error!r}): name the workers with --ssh"
        ) from None
    if os_login is None:
        # One who may not read the project may still log in, and ssh says so if not.
        with suppress(SPMDJobError):
            shared = _read(asked.project_question, answers).get("commonInstanceMetadata", {})
            items = {item["key"]: item.get("value") for item in shared.get("items", ())}
            os_login = items.get("enable-oslogin")
    enabled = str(os_login).lower() == "true"
    return _Node(vm, str(node.get("id")), node.get("acceleratorType"), workers, enabled)


def _os_login_user(project: str | None) -> str:
    question = f"compute os-login describe-profile --project={project}"
    accounts = _read(question, {question: _gcloud(question)}).get("posixAccounts", [])
    accounts.sort(key=lambda a: (a.get("username") != getpass.getuser(), not a.get("primary")))
    if not accounts or "username" not in accounts[0]:
        raise ClusterError("your profile has none yet")
    return str(accounts[0]["username"])


def _label(vm: _Vm, vms: Sequence[_Vm]) -> str:
    """The shortest name that tells it from the others."""
    zones = [other.zone for other in vms if other.name == vm.name]
    if zones.count(vm.zone) > 1:
        return f"{vm.project}/{vm.zone}/{vm.name}"
    return f"{vm.zone}/{vm.name}" if len(zones) > 1 else vm.name


def _machine(
    node: _Node, index: int, label: str, cloud_user: Callable[[str | None], str]
) -> Machine:
    address = node.workers[index][-1]
    settings = ssh_settings(f"{node.vm.user}@{address}" if node.vm.user else address)
    [user] = settings["user"]
    chosen = f"{user}@" if node.vm.user or user != pwd.getpwuid(os.getuid()).pw_name else ""
    login = f"gcloud compute tpus tpu-vm ssh {chosen}{node.vm.arguments} --worker={index}"
    try:
        if not chosen:
            user = cloud_user(node.vm.project) if node.os_login else getpass.getuser()
    except SPMDJobError as error:
        raise ClusterError(
            f"--tpu-vm {label}: it uses OS Login, and your user there is not known ({error}): "
            f"run `{login}` once, or write USER@NAME"
        ) from None
    options = [*_identities(settings), *_host_keys(f"tpu.{node.id}-{index}", settings)]
    return Machine(
        name=label if len(node.workers) == 1 else f"{label}-w-{index}",
        destination=f"{user}@{address}",
        options=tuple(word for option in options for word in ("-o", option)),
        known_addresses=node.workers[index],
        tpu_vm=label,
        accelerator=node.accelerator,
        login=login,
    )


def _identities(settings: dict[str, list[str]]) -> list[str]:
    if not (key := Path.home() / ".ssh/google_compute_engine").exists():
        return []
    # Naming any key makes ssh forget its default ones.
    own = [p for p in settings.get("identityfile", ()) if os.path.exists(os.path.expanduser(p))]
    return [f'IdentityFile="{path}"' for path in (str(key).replace("%", "%%"), *own)]


def _host_keys(alias: str, settings: dict[str, list[str]]) -> list[str]:
    file = Path.home() / ".ssh/google_compute_known_hosts"
    if "hostkeyalias" in settings or not os.access(file, os.R_OK):
        return []
    # gcloud adds the end of the host's key to the alias, so a new key has an alias further down.
    pattern = rf"(?m)^({re.escape(alias)}(?:-[\w+/=]*)?) "
    if not (recorded := re.findall(pattern, file.read_text("ascii", "replace"))):
        return []
    # As a global file, it is read beside the user's own, and ssh never writes to it.
    files = [*" ".join(settings.get("globalknownhostsfile", ())).split(), str(file)]
    quoted = " ".join(f'"{path}"' for path in files if path != "none")
    return [f"HostKeyAlias={recorded[-1]}", f"GlobalKnownHostsFile={quoted}"]
