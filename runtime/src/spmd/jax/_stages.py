"""The program that follows a pipeline's timetable: one scan over ticks, with all stages in step.

An array here is *staged* if its first dimension counts the stages and is sharded over their axis.
The layers run under `vmap` over that dimension, and so see the whole mesh as they do in a plain
model. Under `shard_map` they could neither close over sharded arrays nor call `shard_map` with the
script's mesh, as a kernel must. What picks or moves data does run under `shard_map`, so that the
compiler has no choice in what crosses between stages.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from spmd.layout.stages import Timetable

Remat = Union[bool, Callable[..., Any]]


class _Work(NamedTuple):
    """What a stage does in a tick."""

    stage: jax.Array
    is_busy: jax.Array
    microbatch: jax.Array
    round: jax.Array


@dataclass(frozen=True)
class Stages:
    mesh: Mesh
    axis: str
    table: Timetable
    remat: Remat

    def run(
        self, layer: Callable[..., Any], params: Any, inputs: Any, extras: Any, key: Any
    ) -> Any:
        """The first dimension of `inputs`, `extras` and the result counts the microbatches."""
        circular = self.table.rounds > 1
        numbered, shared = _opened(layer, _one_of(params, 1 + circular), inputs, extras, key)
        stack = self._vmap(functools.partial(self._stack, numbered))
        params = self._staged(lambda own: own, *[None] * circular, self.axis)(params)
        work = self._each(self._own_work)
        inputs, extras, shared = self._on_all((inputs, extras, shared), work.stage)

        def compute(now: _Work, fresh: Any, received: Any) -> Any:
            weights = self._each(_at, params, now.round) if circular else params
            given = self._each(_at, extras, now.microbatch)
            return stack(now, fresh, received, weights, given, shared)

        compute = self._rematerialised(compute)

        def tick(received: Any, now: tuple[_Work, Any]) -> tuple[Any, Any]:
            outputs = compute(*now, received)
            return self._each(self._hand_on, outputs), outputs

        entering = jax.tree.map(jax.vmap(self._entering), inputs)
        first = jax.tree.map(lambda leaf: leaf[:, 0], inputs)
        _, outputs = jax.lax.scan(tick, first, _swapped((work, entering)))
        return jax.tree.map(self._from_the_last, _swapped(outputs))

    def _stack(
        self, layer: Callable[..., Any], now: _Work, fresh: Any, received: Any, *rest: Any
    ) -> Any:
        """One stage's tick.

        An idle stage computes too: a branch around it would make the devices of one program differ
        in their collectives. It works on a real microbatch, and nothing uses the result.
        """
        enters = ~now.is_busy | ((now.stage == 0) & (now.round == 0))
        x = jax.tree.map(functools.partial(jax.lax.select, enters), fresh, received)
        x, weights, given, shared = _counting_if(now.is_busy, (x, *rest))
        depth = len(jax.tree.leaves(weights)[0])
        numbers = (now.round * self.table.stages + now.stage) * depth + np.arange(depth, dtype="i4")

        def through(x: Any, each: tuple[Any, jax.Array]) -> tuple[Any, None]:
            return layer(*each, now.microbatch, x, given, *shared), None

        return jax.lax.scan(through, x, (weights, numbers))[0]

    def _rematerialised(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        if not self.remat and self.table.rounds == 1:
            return compute
        # With rounds, to keep everything would be to keep a copy of the weights for each tick.
        policy = self.remat or jax.checkpoint_policies.dots_saveable
        return jax.checkpoint(
            compute, policy=policy if callable(policy) else None, prevent_cse=False
        )

    def _own_work(self) -> _Work:
        stage = jax.lax.axis_index(self.axis)
        columns = (jnp.asarray(column)[stage] for column in self.table.work())
        return _Work(jnp.full(self.table.ticks, stage), *columns)

    def _hand_on(self, outputs: Any) -> Any:
        stages = self.table.stages
        senders = range(stages if self.table.rounds > 1 else stages - 1)
        pairs = [(sender, (sender + 1) % stages) for sender in senders]
        return jax.lax.ppermute(outputs, self.axis, pairs)  # type: ignore[no-untyped-call]

    def _entering(self, inputs: jax.Array) -> jax.Array:
        """Stage 0's microbatch in each tick. A gather would cost a scatter in the backward pass."""
        table, part = self.table, inputs.shape[1:]
        groups = inputs.reshape(table.microbatches // table.group, 1, table.group, *part)
        in_rounds = groups.repeat(table.rounds, 1).reshape(table.ticks - table.stages + 1, *part)
        return jnp.concatenate([in_rounds, inputs[-1:].repeat(table.stages - 1, 0)])

    def _from_the_last(self, outputs: jax.Array) -> Any:
        """Of every stage's output in every tick, the finished microbatches."""
        if jnp.issubdtype(outputs.dtype, jax.dtypes.prng_key):
            numbers = self._from_the_last(jax.random.key_data(outputs))
            return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(outputs))
        table, part = self.table, outputs.shape[2:]

        def finished(own: jax.Array) -> jax.Array:
            groups = table.microbatches // table.group
            rounds = own[table.stages - 1 :].reshape(groups, table.rounds, table.group, *part)
            last = rounds[:, -1].reshape(table.microbatches, *part)
            is_last = jax.lax.axis_index(self.axis) == table.stages - 1
            return jax.lax.select(is_last, last, jnp.zeros_like(last))

        return self._each(finished, outputs).sum(0, dtype=outputs.dtype)

    def _on_all(self, tree: Any, staged: jax.Array) -> Any:
        """A staged copy. With `shard_map` alone, its bfloat16 gradient aborts JAX 0.10 on CPU."""
        return self._each(lambda own: own, self._vmap(lambda _: tree)(staged))

    def _vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # An Explicit axis is in the arrays' types, where `vmap` finds it.
        name = self.axis if self.axis in self.mesh.auto_axes else None
        return jax.vmap(function, spmd_axis_name=name)

    def _each(self, function: Callable[..., Any], *staged: Any) -> Any:
        """Each stage calls the function on its own part."""
        return self._staged(lambda *own: function(*_at(own, 0)), self.axis)(*staged)

    def _staged(self, function: Callable[..., Any], *spec: str | None) -> Any:
        return jax.shard_map(
            lambda *own: jax.tree.map(lambda leaf: leaf[np.newaxis], function(*own)),
            mesh=self.mesh,
            in_specs=PartitionSpec(*spec),  # type: ignore[no-untyped-call]
            out_specs=PartitionSpec(self.axis),  # type: ignore[no-untyped-call]
            axis_names={self.axis},
            check_vma=False,
        )


def _opened(
    layer: Callable[..., Any], weights: Any, inputs: Any, extras: Any, key: Any
) -> tuple[Callable[..., Any], list[Any]]:
    """The layer as a function of the arrays that it closes over too, and those arrays.

    Their gradients are then summed over the stages once, and not in every layer of every tick.
    """

    def numbered(weights: Any, number: Any, microbatch: Any, x: Any, given: Any) -> Any:
        if key is not None:
            own = jax.random.fold_in(jax.random.fold_in(key, number), microbatch)
            given = {**given, "key": own}
        return layer(weights, x, **given)

    index = np.int32(0)
    return jax.closure_convert(numbered, weights, index, index, *_one_of((inputs, extras), 1))


def _one_of(tree: Any, leading: int) -> Any:
    """The arrays' types without these dimensions."""

    def without(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        sharding = jax.typeof(leaf).sharding
        rest = sharding.update(spec=PartitionSpec(*sharding.spec[leading:]))  # type: ignore[no-untyped-call]
        return jax.ShapeDtypeStruct(leaf.shape[leading:], leaf.dtype, sharding=rest)  # type: ignore[no-untyped-call]

    return jax.tree.map(without, tree)


def _at(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, 0, False), tree)


def _swapped(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)


def _counting_if(is_busy: jax.Array, tree: Any) -> Any:
    """The same arrays, which get no gradient from an idle tick.

    There a layer sees inputs that are not its own, so its zero gradient may come out as 0 * NaN.
    """
    return jax.tree.map(
        lambda leaf: _gate(is_busy, leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf, tree
    )


# A `where` on the value itself would be kept for the backward pass: all the weights, in each tick.
@jax.custom_jvp
def _gate(is_open: jax.Array, value: jax.Array) -> jax.Array:
    return value


@_gate.defjvp
def _gate_tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    is_open, value = primals
    return value, jnp.where(is_open, tangents[1], 0)
