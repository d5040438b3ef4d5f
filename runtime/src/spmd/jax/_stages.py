"""The program that follows a pipeline's timetable: one scan over ticks, with all stages in step.

An array here is *staged* if its first dimension counts the stages of all replicas, and is sharded
over their axes. The layers run under `vmap` over that dimension, and so see the mesh as they do in
a plain model. Under `shard_map` they could neither close over sharded arrays nor call `shard_map`
with the script's mesh, as a kernel must. What picks or moves data does run under `shard_map`, so
that the compiler has no choice in what crosses between stages.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from spmd.jax._layer import Layer, one_of, opened, partition
from spmd.layout.stages import Timetable

Remat = Union[bool, Callable[..., Any]]
_Spec = list[tuple[str, ...]]


class _Work(NamedTuple):
    """What a stage does in a tick."""

    stage: jax.Array
    replica: jax.Array
    is_busy: jax.Array
    microbatch: jax.Array
    round: jax.Array


@dataclass(frozen=True)
class Stages:
    mesh: Mesh
    axis: str
    table: Timetable
    remat: Remat
    batch_axes: tuple[str, ...]
    # The first of the batch axes.
    replica_axes: tuple[str, ...]

    def run(
        self, layer: Callable[..., Any], params: Any, inputs: Any, extras: Any, key: Any
    ) -> Any:
        """The first dimension of `inputs`, `extras` and the result counts the microbatches."""
        circular = self.table.rounds > 1
        params = self._staged(params, *[()] * circular, (self.axis,))
        pinned = functools.partial(self._pinned, [None], self.batch_axes)
        inputs, extras = self._staged(pinned((inputs, extras)), (), self.replica_axes)
        types = one_of(params, 2 + circular), one_of(inputs, 2), one_of(extras, 2)
        numbered, shared = opened(layer, *types, key)
        shared, work = self._staged(shared), self._each(self._own_work)
        stack = self._vmap(functools.partial(self._stack, numbered), self._axes)

        @functools.partial(jax.checkpoint, policy=self._policy, prevent_cse=False)
        def compute(now: _Work, fresh: Any, received: Any) -> Any:
            weights = self._each(_at, params, now.round) if circular else params
            given = self._each(_at, extras, now.microbatch)
            return stack(now, fresh, received, weights, given, shared)

        def tick(received: Any, now: tuple[_Work, Any]) -> tuple[Any, Any]:
            outputs = compute(*now, received)
            return self._each(self._hand_on, outputs), outputs

        entering = jax.tree.map(jax.vmap(self._entering), inputs)
        first = jax.tree.map(lambda leaf: leaf[:, 0], inputs)
        _, outputs = jax.lax.scan(tick, first, _swapped((work, entering)))
        return pinned(jax.tree.map(self._from_the_last, _swapped(outputs)))

    def _stack(self, layer: Layer, now: _Work, fresh: Any, received: Any, *rest: Any) -> Any:
        """One stage's tick.

        An idle stage computes too: a branch around it would make the devices of one program differ
        in their collectives. It works on a real microbatch, and nothing uses the result.
        """
        enters = ~now.is_busy | ((now.stage == 0) & (now.round == 0))
        x = jax.tree.map(functools.partial(jax.lax.select, enters), fresh, received)
        x, weights, given, shared = _counting_if(now.is_busy, (x, *rest))
        depth = len(jax.tree.leaves(weights)[0])
        numbers = (now.round * self.table.stages + now.stage) * depth + np.arange(depth, dtype="i4")

        part = now.replica * self.table.microbatches + now.microbatch

        pinned = functools.partial(self._pinned, (), self.batch_axes[len(self.replica_axes) :])

        def through(x: Any, each: tuple[Any, jax.Array]) -> tuple[Any, None]:
            return pinned(layer(*each, part, pinned(x), given, *shared)), None

        return jax.lax.scan(through, x, (weights, numbers))[0]

    def _pinned(self, leading: Sequence[None], axes: tuple[str, ...], tree: Any) -> Any:
        """With the rows split over these axes. Under FSDP, the compiler might gather them."""
        rows = tuple(name for name in axes if name in self.mesh.auto_axes)

        def pin(leaf: jax.Array) -> Any:
            rest = [PartitionSpec.UNCONSTRAINED] * (leaf.ndim - len(leading) - 1)
            spec = partition([*leading, rows, *rest])
            return jax.lax.with_sharding_constraint(leaf, NamedSharding(self.mesh, spec))  # type: ignore[no-untyped-call]

        return jax.tree.map(pin, tree) if rows else tree

    def _own_work(self) -> _Work:
        stage = jax.lax.axis_index(self.axis)
        replica = jax.lax.axis_index(self.replica_axes) if self.replica_axes else 0
        columns = (jnp.asarray(column)[stage] for column in self.table.work())
        return _Work(*(jnp.full(self.table.ticks, own) for own in (stage, replica)), *columns)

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
        table = self.table

        def finished(own: jax.Array) -> jax.Array:
            part = own.shape[2:]
            rounds = own[0, table.stages - 1 :].reshape(-1, table.rounds, table.group, *part)
            last = rounds[:, -1].reshape(1, table.microbatches, *part)
            is_last = jax.lax.axis_index(self.axis) == table.stages - 1
            return jax.lax.select(is_last, last, jnp.zeros_like(last))

        by_stage = self._manual(finished, [self._axes], [(self.axis,), (), self.replica_axes])
        return by_stage(outputs).sum(0, dtype=outputs.dtype)

    @property
    def _policy(self) -> Any:
        """Never to keep everything: each tick would keep a copy of the stage's weights."""
        policies = jax.checkpoint_policies
        if callable(self.remat):
            return self.remat
        return policies.nothing_saveable if self.remat else policies.dots_saveable

    @property
    def _axes(self) -> tuple[str, ...]:
        return self.axis, *self.replica_axes

    def _staged(self, tree: Any, *spec: tuple[str, ...]) -> Any:
        """Each stage's part of arrays that `spec` shards, and a copy along the axes that it omits.

        The copies' gradients are summed here, outside the loop. `shard_map` would make the copies
        itself, but its sum of bfloat16 aborts JAX 0.10 on CPU.
        """
        copied = tuple(name for name in self._axes if not any(name in axes for axes in spec))
        marks = self._manual(lambda: jnp.zeros(1), [], [copied])()
        copies = self._vmap(lambda _: tree, copied)(marks)
        return self._manual(lambda own: own, [copied, *spec], [self._axes])(copies)

    def _vmap(self, function: Callable[..., Any], axes: tuple[str, ...]) -> Any:
        # Explicit axes are in the arrays' types, where `vmap` finds them.
        names = tuple(name for name in axes if name in self.mesh.auto_axes)
        return jax.vmap(function, spmd_axis_name=names or None)

    def _each(self, function: Callable[..., Any], *staged: Any) -> Any:
        """Each stage calls the function on its own part."""

        def on_parts(*own: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf[np.newaxis], function(*_at(own, 0)))

        return self._manual(on_parts, [self._axes], [self._axes])(*staged)

    def _manual(self, function: Callable[..., Any], takes: _Spec, gives: _Spec) -> Any:
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=partition(takes),
            out_specs=partition(gives),
            axis_names=set(self._axes),
            check_vma=False,
        )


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
