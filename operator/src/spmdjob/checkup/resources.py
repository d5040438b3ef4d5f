"""What a pod asks for, as the scheduler and a quota count it."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from spmdjob.api.base import Json
from spmdjob.errors import Invalid

Amounts = dict[str, Decimal]
KINDS = ("requests", "limits")
_GIB = 2**30


def amounts(quantities: Json | None) -> Amounts:
    given = {name: value for name, value in (quantities or {}).items() if value is not None}
    try:
        # Through text, or 0.1 would be a little more than a tenth.
        return {name: parse_quantity(str(value)) for name, value in given.items()}  # type: ignore[no-untyped-call]
    except ValueError as error:
        raise Invalid(f"a resource's amount should be such as 2, 500m or 4Gi: {error}") from None


def stated(holder: Json, kind: str) -> Amounts:
    """A container's or a pod's own. A request that is left out is as large as its limit."""
    resources = holder.get("resources") or {}
    return amounts(resources.get("limits")) | amounts(resources.get(kind))


def of_pod(spec: Json, kind: str) -> Amounts:
    """The most that its containers take at any one time."""

    def of(holder: Json) -> Counter[str]:
        return Counter(stated(holder, kind))

    lasting, peak = Counter[str](), Counter[str]()
    for container in spec.get("initContainers", []):
        peak |= lasting + of(container)
        if container.get("restartPolicy") == "Always":
            lasting += of(container)
    peak |= sum(map(of, spec["containers"]), lasting)
    return {name: Decimal(amount) for name, amount in (peak | of(spec)).items()}


def with_defaults(spec: Json, limit_ranges: Sequence[Json]) -> Json:
    """The pod, once a namespace's LimitRanges have filled in what its containers leave out."""
    rules = [r for one in limit_ranges for r in one["spec"]["limits"] if r["type"] == "Container"]
    limits = {name: n for rule in rules for name, n in rule.get("default", {}).items()}
    requests = {name: n for rule in rules for name, n in rule.get("defaultRequest", {}).items()}

    def filled(container: Json) -> Json:
        own = {kind: stated(container, kind) for kind in KINDS}
        both = {"limits": limits | own["limits"], "requests": requests | own["requests"]}
        return container | {"resources": both}

    return spec | {key: [*map(filled, spec[key])] for key in ("initContainers", "containers")}


def text(name: str, amount: Decimal) -> str:
    if name.endswith(("memory", "storage")):
        return f"{amount / _GIB:,.2f} GiB"
    return f"{amount.normalize():,f}"
