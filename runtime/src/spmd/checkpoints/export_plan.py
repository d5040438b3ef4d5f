"""Which files an export consists of, under the names that Hugging Face looks for. No I/O."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

MODEL, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# `from_pretrained` takes any one of these for a whole model, and prefers them in its own order.
ENTRANCES = frozenset({MODEL, INDEX, ADAPTER_CONFIG})
FILE_BYTES = 2 * 10**9


class Plan(NamedTuple):
    """In the order of writing. The very last file is the entrance, so a part never loads."""

    before: dict[str, bytes]
    # The names of the tensors in each file.
    weights: dict[str, list[str]]
    after: dict[str, bytes]

    @property
    def names(self) -> list[str]:
        return [*self.before, *self.weights, *self.after]


def plan_files(sizes: Mapping[str, int], small: Mapping[str, bytes], limit: int) -> Plan:
    """`sizes` is each tensor's bytes, and `small` is the other files, such as `config.json`."""
    if not sizes:
        raise ValueError("there is no tensor to export; pass the model, or its parameters")
    before = dict(small)
    if config := before.pop(ADAPTER_CONFIG, None):
        # PEFT reads no index.
        return Plan(before, {ADAPTER: list(sizes)}, {ADAPTER_CONFIG: config})
    groups = _groups(sizes, limit)
    if len(groups) == 1:
        return Plan(before, {MODEL: groups[0]}, {})
    weights = {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }
    index = {
        "metadata": {"total_size": sum(sizes.values())},
        "weight_map": {name: file for file, group in weights.items() for name in group},
    }
    return Plan(before, weights, {INDEX: json.dumps(index, indent=2).encode()})


def _groups(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """A tensor cannot be divided, so one that is over the limit gets a file to itself."""
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if not groups or size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return groups
