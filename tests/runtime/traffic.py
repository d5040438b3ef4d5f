"""What a compiled program sends between groups of devices, read from XLA's text of it."""

import math
import re
from typing import NamedTuple

import numpy as np

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast"
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(?:-start)?\(")
_CALLED = re.compile(r"(?:body|condition|calls|to_apply|_computations?)=\{?((?:%[\w.-]+(?:, )?)+)")


class Crossing(NamedTuple):
    kind: str
    # Of one device's result.
    shapes: list[tuple[int, ...]]
    # In one run of the program, by all devices, with the ring algorithm.
    bytes: float


def crossings(compiled, mesh, axis):
    """Every collective that joins devices at different positions on this axis."""
    position = np.indices(mesh.devices.shape)[mesh.axis_names.index(axis)].ravel()
    found = []
    for line, times in _instructions(compiled.as_text()):
        if not (match := _COLLECTIVE.search(line)):
            continue
        arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", match[1])
        shapes = [tuple(_numbers(sizes)) for _, sizes in arrays]
        size = sum(int(bits or 8) // 8 * math.prod(_numbers(sizes)) for bits, sizes in arrays)
        groups = position[_groups(line, mesh.size)]
        if copies := sum(_copies(match[2], group) for group in groups):
            found.append(Crossing(match[2], shapes, times * size * copies))
    return found


def _copies(kind, group):
    """How many times a result's size one group sends from a position to another."""
    size, hops = len(group), np.count_nonzero(group != np.roll(group, 1))
    return {
        "collective-permute": hops / 2,
        "all-reduce": hops * 2 * (size - 1) / size,
        "all-gather": hops * (size - 1) / size,
        "reduce-scatter": hops * (size - 1),
        "all-to-all": np.count_nonzero(group != group[:, None]) / size,
    }[kind]


def _instructions(text):
    """Each with the number of times that it runs."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def walk(name, times):
        for line in bodies[name].splitlines():
            yield line, times
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
            turns = int(trips[1]) if trips else math.nan if " while(" in line else 1
            for called in re.findall(r"%[\w.-]+", " ".join(_CALLED.findall(line))):
                yield from walk(called, times * turns)

    return walk(re.search(r"^ENTRY (\S+)", text, re.M)[1], 1)


def _groups(line, devices):
    """XLA spells them as lists, as a reshaped range, or as some axes of a mesh."""
    spelt = re.split("replica_groups=|source_target_pairs=", line)[1]
    if spelt.startswith("{}"):
        return np.array([np.arange(devices)] if "replica_groups" in line else [], int)
    if listed := re.match(r"\{(\{.*?\})\}", spelt):
        return np.array([_numbers(group) for group in listed[1].split("},")])
    if ranged := re.match(r"\[([\d,]+)\]<=(\S+)", spelt):
        return _range(ranged[2]).reshape(_numbers(ranged[1]))
    axes, order, along = re.match(
        r"mesh\[(.*?)\](?:, device_ids=\((\S+)\))? \{(.*?)\}", spelt
    ).groups()
    sizes = {name: int(size) for name, size in re.findall(r"('\w+')=(\d+)", axes)}
    ids = _range(order) if order else np.arange(math.prod(sizes.values()))
    inner = [list(sizes).index(name) for name in re.split(", ?", along)]
    moved = np.moveaxis(ids.reshape(list(sizes.values())), inner, range(-len(inner), 0))
    return moved.reshape(-1, math.prod(moved.shape[-len(inner) :]))


def _range(spelt):
    shape, _, order = map(_numbers, spelt.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape)))


def _numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]
