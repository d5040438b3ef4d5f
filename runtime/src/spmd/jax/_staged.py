"""Arrays with a part for each stage of a pipeline, and the two ways to compute on those parts.

An array is *staged* if its first dimension counts the stages of all replicas, and is sharded over
their axes. Layers run under `vmap` over that dimension, and so see the mesh as they do in a plain
model. Under `shard_map` they could neither close over sharded arrays nor call `shard_map` with the
script's mesh, as a kernel must. What picks or moves data does run under `shard_map`, so that the
compiler has no choice in what crosses between stages.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# The mesh axes that split each of an array's first dimensions.
Split = Sequence[tuple[str, ...]]


@dataclass(frozen=True)
class StageAxes:
    mesh: Mesh
    stage: str
    replicas: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.stage, *self.replicas

    def staged(self, tree: Any, *split: tuple[str, ...]) -> Any:
        """Each stage's part of arrays that are split so, and a copy along the axes left out.

        The copies' gradients are summed here, outside the loop. `shard_map` would make the copies
        itself, but its sum of bfloat16 aborts JAX 0.10 on CPU.
        """
        copied = tuple(name for name in self.names if not any(name in axes for axes in split))
        tree = jax.tree.map(lambda leaf: self._typed(leaf, split), tree)
        copies = self.vmap(lambda _: tree, copied)(self.made(lambda: jnp.zeros(1), copied))
        return self.each(lambda own: own, copies, takes=[copied, *split])

    def made(self, make: Callable[[], Any], axes: tuple[str, ...]) -> Any:
        """What the positions on these axes make, joined along the first dimension."""
        return self._manual(make, (), partition([axes]), self.names)()

    def vmap(self, function: Callable[..., Any], axes: tuple[str, ...]) -> Any:
        # Explicit axes are in the arrays' types, where `vmap` finds them.
        names = tuple(name for name in axes if name in self.mesh.auto_axes)
        return jax.vmap(function, spmd_axis_name=names or None)

    def each(
        self,
        function: Callable[..., Any],
        tree: Any,
        *staged: Any,
        takes: Split = (),
        gives: Split = (),
    ) -> Any:
        """Each stage calls the function on its part of each array, and keeps the array's rank.

        `takes` and `gives` are for arrays and results that are not staged.
        """

        def call(leaf: jax.Array) -> Any:
            own, result = (self._split(leaf, split or [self.names]) for split in (takes, gives))
            specs = partition(own), *[partition([self.names])] * len(staged)
            manual = {*self.names, *itertools.chain(*own)}
            return self._manual(function, specs, partition(result), manual)(leaf, *staged)

        return jax.tree.map(call, tree)

    def pinned(self, split: Split, tree: Any) -> Any:
        """With the Auto axes among these on the first dimensions, and the rest left open."""
        auto = [tuple(name for name in axes if name in self.mesh.auto_axes) for axes in split]

        def pin(leaf: jax.Array) -> Any:
            spec = partition([*auto, *[PartitionSpec.UNCONSTRAINED] * (leaf.ndim - len(auto))])
            return jax.lax.with_sharding_constraint(leaf, NamedSharding(self.mesh, spec))  # type: ignore[no-untyped-call]

        return jax.tree.map(pin, tree) if any(auto) else tree

    def _split(self, leaf: jax.Array, leading: Split) -> Split:
        """With the other axes in the array's type, along which JAX 0.10 would gather it."""
        others = (
            tuple(name for name in names_in(entry) if name not in self.names)
            for entry in jax.typeof(leaf).sharding.spec
        )
        return [own + rest for own, rest in itertools.zip_longest(leading, others, fillvalue=())]

    def _typed(self, leaf: jax.Array, leading: Split) -> Any:
        """`shard_map` does not itself move an array along Explicit axes."""
        if not (explicit := self.mesh.explicit_axes):
            return leaf
        split = (tuple(n for n in axes if n in explicit) for axes in self._split(leaf, leading))
        return jax.sharding.reshard(leaf, NamedSharding(self.mesh, partition(split)))  # type: ignore[no-untyped-call]

    def _manual(
        self, function: Callable[..., Any], takes: Any, gives: Any, axes: Iterable[str]
    ) -> Any:
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=takes,
            out_specs=gives,
            axis_names=set(axes),
            check_vma=False,
        )


def names_in(axes: str | Sequence[str] | None) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def partition(dimensions: Iterable[Any]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in dimensions))  # type: ignore[no-untyped-call]
