"""Plans for trees. Small leaves of one dtype travel together in a bundle, and a large one in a call of its own.

On a node, `allreduce` and `reduce` need no bundles: one job works on all the leaves where they lie.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll.calls import inner
from mpicoll.calls.bundles import Bundle, bundles_of
from mpicoll.calls.description import Call, Plan
from mpicoll.calls.inner import Operand
from mpicoll.calls.refusal import failing_together
from mpicoll.calls.session import inner_calls
from mpicoll.calls.tree_checks import Leaf, judge_leaves
from mpicoll.native import tree_builtins
from mpicoll.payloads import foreign, leaf_memory, outlines, trees
from mpicoll.payloads.arrays import ArraySpec
from mpicoll.payloads.devices import CPU
from mpicoll.payloads.filling import filler
from mpicoll.payloads.trees import Leaves
from mpicoll.reduction.kernels import TableCombiner
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import Form
from mpicoll.transport.group import Group


def plan_tree(group: Group, calls: list[Call], digest: int) -> Plan:
    leaves = judge_leaves(group, calls, digest)
    tree_builtins.load()
    job = _node_job(group, calls[0], leaves, digest)
    return _InPlacePlan(group, calls, leaves, job) if job else _BundledPlan(group, calls, leaves, digest)


class _TreePlan:
    def __init__(self, group: Group, calls: list[Call], leaves: list[Leaf]) -> None:
        self._group, self._call, self._leaves = group, calls[group.rank], leaves
        self._receives = inner.receives(self._call, group.rank)
        self._scalars = [index for index, leaf in enumerate(leaves) if leaf.scalar]
        sender = calls[self._call.option("root")] if inner.has_one_sender(self._call) else None
        self._blueprint = sender and trees.read_blueprint(sender.detail)  # type: ignore[arg-type]
        self._addresses, self._endangered = (b"", b""), list[int]()

    def _sources(self, x: Leaves | None, out: Leaves | None) -> list[Any]:
        """The input's leaves, with copies of those that writing the output could spoil before they are read."""
        if out is None:
            return x.items if x else []
        sources = leaf_memory.bounds_of(x.items, x.survey) if x else None
        targets = leaf_memory.bounds_of(out.items, out.survey)
        addresses = b"" if sources is None else sources.tobytes(), targets.tobytes()
        if addresses != self._addresses:
            dense = np.array([getattr(spec, "dense", False) for spec in out.spec.leaves], bool)
            leaf_memory.require_distinct(out.spec.names, targets, dense, sources)
            if x and sources is not None:
                alike = [
                    isinstance(mine, ArraySpec) and mine.dense and mine.shape == getattr(theirs, "shape", None)
                    for mine, theirs in zip(x.spec.leaves, out.spec.leaves, strict=True)
                ]
                self._endangered = leaf_memory.endangered(sources, targets, dense & np.array(alike, bool))
            self._addresses = addresses
        items = x.items if x else []
        for index in self._endangered:
            items[index] = items[index].copy()
        return items

    def _new_tree(self, x: Leaves | None, results: list[Any]) -> Any:
        treespec, outline, libraries = self._blueprint or (x.treespec, x.outline, x.libraries)  # type: ignore[union-attr]
        for index in self._scalars:
            results[index] = results[index][()]
        if libraries:
            results = list(map(foreign.from_numpy, results, libraries))
        return outlines.rebuild(treespec, outline, results)


def _node_job(group: Group, call: Call, leaves: list[Leaf], digest: int) -> Any:
    """All ranks choose alike, since none of this differs between them."""
    options = dict(call.options)
    plain = options.pop("algorithm") == "auto" and call.name in ("allreduce", "reduce") and options.pop("op") in OPS
    root = options.pop("root", None)
    if not (plain and group.node and leaves) or any(value for name, value in options.items() if name != "dtype"):
        return None
    if not all(leaf.reduction and leaf.device == CPU for leaf in leaves):
        return None
    combiners = {leaf.reduction: TableCombiner(leaf.reduction, group.size) for leaf in leaves if leaf.reduction}
    if not all(combiner.address((Form.RAW,) * group.size, (Form.FINAL,)) for combiner in combiners.values()):
        return None
    from mpicoll.transport.tree_job import TreeJob

    counted = [(leaf.size, combiners[leaf.reduction]) for leaf in leaves if leaf.reduction]
    return TreeJob(group.node, tree_builtins.load()["reduce_leaves"], counted, root, digest)


class _InPlacePlan(_TreePlan):
    def __init__(self, group: Group, calls: list[Call], leaves: list[Leaf], job: Any) -> None:
        super().__init__(group, calls, leaves)
        self._job, self._allocate = job, leaf_memory.allocator([(leaf.shape, leaf.dtype) for leaf in leaves])
        x, out = self._call.x.leaves, self._call.out.leaves if self._call.out else ()
        self._repacked = [at for at, spec in enumerate(x) if not (spec.dense and spec.dtype == leaves[at].source)]
        self._staged = [at for at, spec in enumerate(out) if not spec.dense]

    def __call__(self, x: Operand, out: Leaves | None) -> Any:
        sources = self._sources(x.value, out)
        for index in self._repacked:
            sources[index] = np.array(sources[index], self._leaves[index].source, order="C")
        if out is None:
            results = self._allocate() if self._receives else []
            self._job.run(sources, results)
            return self._new_tree(x.value, results) if self._receives else None
        targets = out.items.copy() if self._staged else out.items
        for index in self._staged:
            targets[index] = np.empty(self._leaves[index].shape, self._leaves[index].dtype)
        self._job.run(sources, targets)
        for index in self._staged:
            out.items[index][...] = targets[index]
        return out.tree


class _BundledPlan(_TreePlan):
    def __init__(self, group: Group, calls: list[Call], leaves: list[Leaf], digest: int) -> None:
        super().__init__(group, calls, leaves)
        self._digest, self._inner = digest, inner_calls(group)
        self._bundles, self._alone = bundles_of(group, self._call, leaves)
        # These can fail after other leaves are done, so then `out` is filled only when all are.
        self._fills_last = any(leaf.uncertain for leaf in leaves)
        self.scratch_bytes = max((bundle.scratch_bytes for bundle in self._bundles), default=0)

    def __call__(self, x: Operand | None, out: Leaves | None) -> Any:
        own, written = x and x.value, None if self._fills_last else out
        sources = self._sources(own, written)
        results = written.items if written else [None] * len(self._leaves)
        for bundle in self._bundles if self._receives and not written else ():
            bundle.allocate(results)
        self._group.agree(self._digest)
        describe, options = inner.like(self._call, x, axis=0)
        for bundle in self._bundles:
            arrived = self._inner(self._describe_bundle, bundle, sources, describe, options)
            if self._receives:
                bundle.unpack(arrived, results)
        for index in self._alone:
            library = own.libraries[index] if own and own.libraries else None
            results[index] = self._inner(
                _describe_leaf, self._call, x, sources[index] if x else None, results[index], library
            )
        if not self._fills_last:
            return None if not self._receives else written.tree if written else self._new_tree(own, results)
        with failing_together(self._group, self._call):
            result = self._new_tree(own, results) if self._receives else None
            fill = filler(out, result, casts=inner.is_reduction(self._call))
        return fill()

    @staticmethod
    def _describe_bundle(
        group: Group, bundle: Bundle, sources: list[Any], describe: Callable[..., Any], options: Any
    ) -> Any:
        """Packs here, so that a rank that runs out of memory tells the others."""
        packed = bundle.pack(sources) if sources else None
        return describe(group, packed, bundle.landing(packed), *options)


def _describe_leaf(group: Group, call: Call, x: Operand | None, leaf: Any, out: Any, library: str | None) -> Any:
    from mpicoll.calls.composite import describe_any

    describe, options = inner.like(call, x)
    return describe_any(group, leaf, out, describe, inner.on_own_arrays(describe, options, library))
