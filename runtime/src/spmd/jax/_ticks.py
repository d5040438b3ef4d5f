"""The program that follows a pipeline's timetable: one scan over ticks, with all stages in step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

import jax
import jax.numpy as jnp
import numpy as np

from spmd.jax._layer import Layer, one_of, opened
from spmd.jax._staged import StageAxes
from spmd.layout.stages import Timetable

Remat = Union[bool, Callable[..., Any]]


class _Work(NamedTuple):
    """What a stage does in a tick."""

    stage: jax.Array
    replica: jax.Array
    is_busy: jax.Array
    microbatch: jax.Array
    round: jax.Array


@dataclass(frozen=True)
class Ticks:
    axes: StageAxes
    table: Timetable
    remat: Remat
    # They begin with the replicas' axes.
    batch_axes: tuple[str, ...]

    def run(
        self, layer: Callable[..., Any], params: Any, inputs: Any, extras: Any, key: Any
    ) -> Any:
        """The first dimension of `inputs`, `extras` and the result counts the microbatches."""
        axes, circular = self.axes, self.table.rounds > 1
        pinned = functools.partial(axes.pinned, [(), self.batch_axes])
        params = axes.staged(params, *[()] * circular, (axes.stage,))
        inputs, extras = axes.staged(pinned((inputs, extras)), (), axes.replicas)
        types = one_of(params, 2 + circular), one_of(inputs, 2), one_of(extras, 2)
        numbered, shared = opened(layer, *types, key)
        shared, work = axes.staged(shared), axes.made(self._own_work, axes.names)
        stack = axes.vmap(functools.partial(self._stack, numbered), axes.names)

        @functools.partial(jax.checkpoint, policy=self._policy, prevent_cse=False)
        def compute(now: _Work, fresh: Any, received: Any) -> Any:
            weights = self._picked(params, now.round) if circular else params
            given = self._picked(extras, now.microbatch)
            return stack(now, fresh, received, weights, given, shared)

        def tick(received: Any, now: tuple[_Work, Any]) -> tuple[Any, Any]:
            outputs = compute(*now, received)
            return axes.each(self._hand_on, outputs), outputs

        first = jax.tree.map(lambda leaf: leaf[:, 0], inputs)
        _, outputs = jax.lax.scan(tick, first, _swapped((work, axes.each(self._entering, inputs))))
        by_stage = [(axes.stage,), (), axes.replicas]
        finished = axes.each(self._finished, _swapped(outputs), gives=by_stage)
        return pinned(jax.tree.map(_summed, finished))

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
        # Under FSDP, the compiler might gather the rows instead of the weights.
        pinned = functools.partial(self.axes.pinned, [self.batch_axes[len(self.axes.replicas) :]])

        def through(x: Any, each: tuple[Any, jax.Array]) -> tuple[Any, None]:
            return pinned(layer(*each, part, pinned(x), given, *shared)), None

        return jax.lax.scan(through, x, (weights, numbers))[0]

    @property
    def _policy(self) -> Any:
        """Never to keep everything: each tick would keep a copy of the stage's weights."""
        policies = jax.checkpoint_policies
        if callable(self.remat):
            return self.remat
        return policies.nothing_saveable if self.remat else policies.dots_saveable

    def _picked(self, tree: Any, index: jax.Array) -> Any:
        """Each stage takes the entry that its own index names."""

        def pick(own: jax.Array, index: jax.Array) -> Any:
            return jax.lax.dynamic_index_in_dim(own, index[0], 1)

        return jax.tree.map(lambda leaf: leaf.squeeze(1), self.axes.each(pick, tree, index))

    # The rest run on one stage's part of an array, whose first dimension has size 1.

    def _own_work(self) -> _Work:
        stage = jax.lax.axis_index(self.axes.stage)
        replica = jax.lax.axis_index(self.axes.replicas) if self.axes.replicas else 0
        columns = (jnp.asarray(column)[stage, np.newaxis] for column in self.table.work())
        return _Work(*(jnp.full((1, self.table.ticks), own) for own in (stage, replica)), *columns)

    def _hand_on(self, output: jax.Array) -> Any:
        stages = self.table.stages
        senders = range(stages if self.table.rounds > 1 else stages - 1)
        pairs = [(sender, (sender + 1) % stages) for sender in senders]
        return jax.lax.ppermute(output, self.axes.stage, pairs)  # type: ignore[no-untyped-call]

    def _entering(self, inputs: jax.Array) -> jax.Array:
        """Stage 0's microbatch in each tick. A gather would cost a scatter in the backward pass."""
        table, part = self.table, inputs.shape[2:]
        in_rounds = inputs.reshape(-1, 1, table.group, *part).repeat(table.rounds, 1)
        after = inputs[:, -1:].repeat(table.stages - 1, 1)
        return jnp.concatenate([in_rounds.reshape(1, -1, *part), after], 1)

    def _finished(self, outputs: jax.Array) -> jax.Array:
        """Of the outputs of all ticks, the finished microbatches. Other stages give zeros."""
        table, part = self.table, outputs.shape[2:]
        rounds = outputs[0, table.stages - 1 :].reshape(-1, table.rounds, table.group, *part)
        last = rounds[:, -1].reshape(1, table.microbatches, *part)
        is_last = jax.lax.axis_index(self.axes.stage) == table.stages - 1
        return jax.lax.select(is_last, last, jnp.zeros_like(last))


def _summed(parts: jax.Array) -> Any:
    if jnp.issubdtype(parts.dtype, jax.dtypes.prng_key):
        numbers = _summed(jax.random.key_data(parts))
        return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(parts))
    return parts.sum(0, dtype=parts.dtype)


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
