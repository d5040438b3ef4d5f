"""The flags that several verbs share, and how their values are read."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from spmdjob.api.limits import MAX_HOSTS_FOLLOWED
from spmdjob.errors import Invalid

_CLUSTER_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d{1,9}(?:\.\d+)?)([dhms]|$)"


@dataclass(frozen=True)
class Where:
    namespace: str | None
    context: str | None
    kubeconfig: Path | None
    ssh: list[str] | None = None
    tpu_vms: list[str] | None = None
    python: str | None = None

    def __post_init__(self) -> None:
        if self.over_ssh and self.names_a_cluster:
            raise Invalid("a job over ssh has no cluster; drop -n, --context and --kubeconfig")

    @property
    def over_ssh(self) -> bool:
        return bool(self.ssh or self.tpu_vms)

    @property
    def names_a_cluster(self) -> bool:
        return bool(self.namespace or self.context or self.kubeconfig)


@dataclass(frozen=True)
class Submission:
    file: str
    overrides: dict[str, str]
    code: Path | None
    replace: bool


def verb_first(words: list[str]) -> list[str]:
    """As with kubectl, the cluster's flags may also stand before the verb."""
    index = 0
    while index < len(words) and words[index].partition("=")[0] in _CLUSTER_FLAGS:
        index += 1 if "=" in words[index] else 2
    return [*words[index : index + 1], *words[:index], *words[index + 1 :]]


def seconds(text: str) -> float:
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise typer.BadParameter(f"{text!r} is not a duration; write 90s, 15m or 1h30m")
    total = sum(float(amount) * _SECONDS[unit or "s"] for amount, unit in re.findall(_PART, text))
    if not total:
        raise typer.BadParameter("it must be longer than 0; leave it out for no limit")
    return total


def overrides(settings: list[str] | None) -> dict[str, str]:
    pairs = [setting.partition("=") for setting in settings or ()]
    for key, equals, _ in pairs:
        if not equals:
            raise Invalid(f"--set {key} has no value; write --set {key}=VALUE")
    return {key: value for key, _, value in pairs}


File = Annotated[
    str, typer.Argument(metavar="FILE", help="An SPMDJob manifest, or - for standard input.")
]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.")]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a field, as in image=repo:2, slices=4, env.LR=0.1, mesh.data=8 or "
        "metadata.name=try. May be repeated.",
    ),
]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print JSON, and only that, on standard output.")
]
Timeout = Annotated[
    float | None,
    typer.Option(parser=seconds, metavar="DURATION", help="Exit 124 after this long, such as 2h."),
]
ShowLogs = Annotated[
    bool,
    typer.Option("--logs/--no-logs", help=f"Show the first {MAX_HOSTS_FOLLOWED} hosts' output."),
]
Summary = Annotated[
    Path | None,
    typer.Option(
        show_default="$GITHUB_STEP_SUMMARY",
        metavar="FILE",
        help="Append how the job ended to this file, as Markdown.",
    ),
]
Parallel = Annotated[int, typer.Option(min=1, metavar="N", help="How many hosts at a time.")]
Namespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", help="Default: the context's."),
]
Context = Annotated[
    str | None,
    typer.Option(help="Default: the kubeconfig's current one."),
]
Kubeconfig = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Default: $KUBECONFIG, then ~/.kube/config, then the pod's own account.",
    ),
]
Ssh = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MACHINES",
        help="Use these machines over ssh, and no cluster: vm1,user@vm2, or a file of them.",
    ),
]
TpuVms = Annotated[
    list[str] | None,
    typer.Option(
        "--tpu-vm",
        metavar="NAME",
        help="Use this TPU VM over ssh, as gcloud describes it: NAME or ZONE/NAME. "
        "Give one for each slice.",
    ),
]
Python = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        help="Over ssh: the hosts' Python, such as venv/bin/python. Default: python3.",
    ),
]
Hosts = Annotated[
    list[str] | None,
    typer.Option(
        "--host", metavar="HOSTS", help="By name, or by index in each slice: lm-0-2, or 0,2,4..7."
    ),
]
Slices = Annotated[
    list[str] | None,
    typer.Option("--slice", metavar="SLICES", help="By index: 0,2,4..7."),
]
