"""The fastest way through this model that gives stock transformers' result."""

from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import RuntimeSpec
from finetune_trainer.attention.function import PACKED_ATTENTION, Pattern
from finetune_trainer.base.comparison import objection_to
from finetune_trainer.checks.kernel import Use
from finetune_trainer.checks.probe import Probe
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.head import LogitTransform
from finetune_trainer.packing.layout import Layout

_OWN_ATTENTION = "it does not leave attention and its mask to transformers' attention interface"


@dataclass(frozen=True)
class Route:
    attention: str
    """PACKED_ATTENTION, or the name of one of transformers' own implementations."""
    layout: Layout
    transform: LogitTransform | None
    uses: list[Use] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_route(
    architecture: Architecture, runtime: RuntimeSpec, context_group: dist.ProcessGroup | None, *, prefixes_pay: bool
) -> Route:
    """Steps down from packs, to one document at a time, to the model's own attention."""
    wanted = Layout(architecture.causal, runtime.packing != "never", context_group=context_group)
    probes: list[Probe] = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if objection := objection_to(lambda: probes.append(Probe(architecture, runtime.disabled_patches))):
            return _stock_route(None, f"no miniature of it could be checked ({objection})", wanted, runtime)
        probe = probes[0]
        if architecture.causal and objection_to(lambda: "sees ahead" if probe.sees_ahead() else None):
            message = "Its tokens see the tokens after them, so it cannot learn to predict those. Use masked-lm."
            raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.training.objective")
        route = _probed_route(probe, wanted, runtime, prefixes_pay=prefixes_pay and architecture.causal)
    if route.transform is None and architecture.causal:
        note = "The chunked loss cannot follow this model's head, so whole logits are built, which takes more memory."
        return replace(route, notes=[*route.notes, note])
    return route


def _probed_route(probe: Probe, wanted: Layout, runtime: RuntimeSpec, *, prefixes_pay: bool) -> Route:
    def objection(layout: Layout) -> str | None:
        fault = objection_to(lambda: probe.fault(PACKED_ATTENTION, layout))
        stumbled = fault and (Pattern.__name__ in fault or PACKED_ATTENTION in fault)
        return _OWN_ATTENTION if stumbled else fault

    # One rank's trials come first: a model that cannot take them could leave its peers waiting in a collective.
    layout, notes = replace(wanted, context_group=None), []
    fault = objection(layout)
    if fault and layout.packing:
        _refuse_if_packing_is_required(runtime, fault)
        layout, notes = replace(layout, packing=False), [f"Training one example at a time: in a pack, {fault}."]
        fault = objection(layout)
    if fault or not (probe.uses or probe.patches):
        return _stock_route(probe, fault or _OWN_ATTENTION, wanted, runtime)

    if wanted.context_group is not None:
        layout = replace(layout, context_group=wanted.context_group)
        if fault := objection(layout):
            raise _context_parallel_refused(fault)
    # A module that runs per document would compute the prefix for each one anyway.
    elif prefixes_pay and layout.packing and not probe.patches:
        layout = layout if objection(replace(layout, share_prefixes=True)) else replace(layout, share_prefixes=True)
    return Route(PACKED_ATTENTION, layout, probe.transform, list(probe.uses), notes)


def _stock_route(probe: Probe | None, cause: str, wanted: Layout, runtime: RuntimeSpec) -> Route:
    _refuse_if_packing_is_required(runtime, cause)
    if wanted.context_group is not None:
        raise _context_parallel_refused(cause)
    layout = replace(wanted, packing=False)
    notes = [f"Training one example at a time, with the model's own attention: {cause}."]
    for attention in ("eager",) if runtime.attention == "eager" else ("sdpa", "eager"):
        if probe and not objection_to(lambda: probe.fault(attention, layout)):  # noqa: B023 (called at once)
            return Route(attention, layout, probe.transform, notes=notes)
    return Route("eager", layout, None, notes=notes)


def _refuse_if_packing_is_required(runtime: RuntimeSpec, cause: str) -> None:
    if runtime.packing == "always":
        message = f"This model cannot be packed exactly: {cause}. Set it to auto."
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.runtime.packing")


def _context_parallel_refused(cause: str) -> JobError:
    message = (
        f"Context parallelism is not exact for this model: {cause}. "
        "Set it to 1, and lower training.maxLength if the longest example then does not fit."
    )
    return JobError(Reason.MODEL_UNSUPPORTED, message, "spec.runtime.contextParallel")
