"""Planning: which groups to reduce across, and how much each local gradient counts.

Every rank sends one number across every group that any parameter is spread over. Summing across groups of
sizes a, b, ... adds up a * b * ... terms, so a gradient cut into n pieces arrives a * b * ... / n times, and
is weighted by the inverse. The groups follow from the parameters alone; gradients decide only the weights.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ._gradients import gradients_of
from ._groups import checked_group, ranks_of, ranks_on
from ._internals import dtensor_types, has_fsdp1, meshes_and_placements
from ._local import Gradients
from ._marks import Marks, marks_of_each

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement


class ParamSet(NamedTuple):
    """Parameters, and groups to treat them as marked sharded across."""

    params: list[Tensor]
    sharded: tuple[dist.ProcessGroup, ...] = ()


class Share(NamedTuple):
    """What the gradients of one layout have in common."""

    pieces: float  # different local tensors that make up one gradient
    stages: int  # pipeline stages that hold a copy
    on_mesh: bool  # a mesh says all there is to say, so the gradient is allowed to be Partial
    partial: bool


@dataclass
class Plan:
    params: list[Tensor]
    gradients: Gradients  # a Partial one has the weight 0
    groups: list[tuple[str, dist.ProcessGroup]] = field(default_factory=list)  # within this pipeline stage
    pp_group: dist.ProcessGroup | None = None
    on_mesh: list[tuple[Tensor, Share]] = field(default_factory=list)  # the same list on all of those ranks
    may_be_partial: bool = False  # a gradient is Partial here, or is missing and may be Partial elsewhere

    @property
    def terms(self) -> int:
        """How many local values a sum across all the groups adds up."""
        return _count_terms(self.groups)


def make_plan(param_sets: Sequence[ParamSet], pp_group: dist.ProcessGroup | None) -> Plan:
    params = functools.reduce(operator.add, [param_set.params for param_set in param_sets])
    if pp_group is not None:
        checked_group(pp_group, "pp_group")
    if not (dist.is_available() and dist.is_initialized()):
        return Plan(params, Gradients(params))
    if has_fsdp1(params):
        raise ValueError(
            "FullyShardedDataParallel (FSDP1) hides how its parameters are sharded: "
            "call the wrapper's own model.clip_grad_norm_(max_norm), or move to fully_shard"
        )

    survey = _Survey(pp_group)
    runs = [run for param_set in param_sets for run in survey.runs(param_set)]
    groups, on_mesh = survey.stage_groups(), list[tuple[Tensor, Share]]()
    terms, weights = _count_terms(groups), list[float]()
    for share, alike in runs:
        weights += [0.0 if share.partial else share.pieces / (terms * share.stages)] * len(alike)
        on_mesh += zip(alike, itertools.repeat(share)) if share.on_mesh else ()
    gradients = Gradients(params, survey.grads, weights)
    return Plan(params, gradients, groups, pp_group, on_mesh, survey.may_be_partial)


def _count_terms(groups: list[tuple[str, dist.ProcessGroup]]) -> int:
    return math.prod(group.size() for _, group in groups)


class _Survey:
    """Collects the groups that parameters use, working out each distinct layout only once."""

    def __init__(self, pp_group: dist.ProcessGroup | None) -> None:
        self.pp_ranks = frozenset() if pp_group is None else ranks_of(pp_group)
        # In order of first use, which unlike any sorting by rank is the same on every rank.
        self.groups: dict[frozenset[int], tuple[str, dist.ProcessGroup]] = {}
        self.grads: list[Any] = []
        self.may_be_partial = False
        self.foreign_ranks: set[int] = set()  # of meshes that leave this rank out

    def runs(self, param_set: ParamSet) -> list[tuple[Share, list[Tensor]]]:
        """Neighbours are mostly alike, and comparing their layouts is much quicker than hashing them."""
        for group in param_set.sharded:
            self._use("parallel state's", group)
        params, dtensor = param_set.params, dtensor_types()
        self.grads += (grads := gradients_of(params))
        types = set(map(type, grads))
        placed = grads
        if types != set(dtensor):
            placed = [g if isinstance(g, dtensor) else p for p, g in zip(params, grads, strict=True)]
        known: dict[object, Share] = {}
        runs, stop = [], 0
        layouts = zip(*meshes_and_placements(placed), marks_of_each(params), strict=True)
        for (mesh, placements, marks), alike in itertools.groupby(layouts):
            if (key := (id(mesh), placements, marks)) not in known:
                known[key] = self._share(mesh, placements, marks or Marks(), param_set.sharded)
            share, run = known[key], slice(stop, stop := stop + len(list(alike)))
            runs.append((share, params[run]))
            self.may_be_partial |= share.partial
            if share.on_mesh and type(None) in types:
                pairs = zip(params[run], grads[run], strict=True)
                self.may_be_partial |= any(grad is None and param.requires_grad for param, grad in pairs)
        return runs

    def stage_groups(self) -> list[tuple[str, dist.ProcessGroup]]:
        everyone = frozenset(range(dist.get_world_size()))
        groups = {everyone: self.groups[everyone]} if everyone in self.groups else self.groups
        for ranks in groups:
            if len(ranks & self.pp_ranks) > 1:
                raise ValueError(
                    f"parameters are spread over ranks {sorted(ranks)}, several of them in pp_group; "
                    "pp_group must hold one rank of each pipeline stage"
                )
            if ranks & self.foreign_ranks:
                raise ValueError(
                    f"some parameters are on a mesh that holds only part of ranks {sorted(ranks)}; on every "
                    "rank, call mark_sharded on them with a group of all the ranks that train the model"
                )
        for first, second in itertools.combinations(groups, 2):
            if math.gcd(len(first), len(second)) % len(first & second):
                raise ValueError(
                    f"the groups of ranks {sorted(first)} and {sorted(second)} are not axes of one grid; "
                    "put the parameters on meshes that span the same ranks"
                )
        return list(groups.values())

    def _share(
        self,
        mesh: DeviceMesh | None,
        placements: Sequence[Placement],
        marks: Marks,
        assumed: tuple[dist.ProcessGroup, ...],
    ) -> Share:
        if marks.is_lost:
            raise ValueError(
                "a parameter has no mark that holds, since it was added to a marked module or was unpickled; "
                "call mark_sharded or mark_replicated on it, or on its module again"
            )
        copies = ranks_of(*marks.replicated)
        marked = [*(group for group in assumed if not ranks_of(group) <= copies), *marks.sharded]
        for group in marked:
            self._use("marked", group)
        splits = {ranks_of(group) for group in marked if group.size() > 1}
        stages = max(1, len(copies & self.pp_ranks))
        if mesh is None:
            return Share(_count_pieces(splits), stages, on_mesh=False, partial=False)

        mesh_ranks = ranks_on(mesh)
        splits = {ranks for ranks in splits if not ranks <= mesh_ranks}  # there, the placements decide
        if mesh.get_coordinate() is None:
            if not splits:
                self.foreign_ranks |= mesh_ranks
            return Share(0, stages, on_mesh=False, partial=False)

        on_mesh = not splits and mesh.size() > 1
        partial = False
        overcount = 1
        for dim, placement in enumerate(placements):
            group = mesh.get_group(dim)
            self._use(mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else "mesh", group)
            if group.size() == 1:
                continue
            if placement.is_replicate():
                if any(ranks_of(group) < ranks for ranks in splits):  # a marked group that holds these copies
                    overcount *= group.size()
                continue
            reduce_op = getattr(placement, "reduce_op", None)
            if placement.is_partial():
                if reduce_op not in ("sum", "avg") or not on_mesh:
                    raise ValueError(
                        f"a {placement!r} gradient must be a sum or an average, of a parameter that is not "
                        "also sharded outside its mesh; redistribute it to Replicate() first"
                    )
                partial = True
            if reduce_op != "avg":  # the terms of an average are weighted just as replicas are
                splits.add(ranks_of(group))
        if mesh.size() == dist.get_world_size():
            self._use("world", checked_group(dist.group.WORLD, "the default group"))
        return Share(_count_pieces(splits) / overcount, stages, on_mesh, partial)

    def _use(self, name: str, group: dist.ProcessGroup) -> None:
        if group.size() > 1:
            self.groups.setdefault(ranks_of(group), (name, group))


def _count_pieces(splits: set[frozenset[int]]) -> int:
    """Into how many pieces a split across each of these sets of ranks cuts a tensor."""
    axes = [ranks for ranks in splits if not any(ranks < other for other in splits)]
    for first, second in itertools.combinations(axes, 2):
        if len(first & second) > 1:
            raise ValueError(
                f"a parameter is sharded across both ranks {sorted(first)} and {sorted(second)}, which "
                "overlap; mark it with one group that holds both"
            )
    return math.prod(map(len, axes))
