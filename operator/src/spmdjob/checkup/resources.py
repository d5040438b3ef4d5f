"""What a pod asks for, as the scheduler and a quota count it."""

from collections import Counter
from decimal import Decimal
from typing import Literal

from kubernetes.utils.quantity import parse_quantity

from spmdjob.api.base import Json
from spmdjob.errors import Invalid

Amounts = dict[str, Decimal]
_GIB = 2**30


def amounts(quantities: Json | None) -> Amounts:
    stated = {name: value for name, value in (quantities or {}).items() if value is not None}
    try:
        # Through text, or 0.1 would be a little more than a tenth.
        return {name: parse_quantity(str(value)) for name, value in stated.items()}  # type: ignore[no-untyped-call]
    except ValueError as error:
        raise Invalid(f"a resource's amount should be such as 2, 500m or 4Gi: {error}") from None


def of_pod(spec: Json, kind: Literal["requests", "limits"]) -> Amounts:
    """The most that its containers take at any one time."""

    def of(holder: Json) -> Counter[str]:
        resources = holder.get("resources") or {}
        # A request that is left out is as large as its limit.
        return Counter(amounts(resources.get("limits")) | amounts(resources.get(kind)))

    lasting, peak = Counter[str](), Counter[str]()
    for container in spec.get("initContainers", []):
        peak |= lasting + of(container)
        if container.get("restartPolicy") == "Always":
            lasting += of(container)
    peak |= sum(map(of, spec["containers"]), lasting)
    return {name: Decimal(amount) for name, amount in (peak | of(spec)).items()}


def text(name: str, amount: Decimal) -> str:
    if name.endswith(("memory", "storage")):
        return f"{amount / _GIB:,.2f} GiB"
    return f"{amount.normalize():,f}"
