"""The fastest way through this model that gives stock transformers' result."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import RuntimeSpec
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.comparison import CheckFailed, first_failure
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.checks.probe import Probe
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.packing.packer import Packer

_WHOLE_LOGITS = "The chunked loss cannot follow this model's head, so whole logits are built, which takes more memory."


@dataclass(frozen=True)
class ExecutionMode:
    attention: str
    """PACKED_ATTENTION, or the name of one of transformers' own implementations."""
    packer: Packer
    probe: Probe | None
    """The miniature that proved it. None if transformers could not run one."""
    notes: list[str] = field(default_factory=list)


def find_execution_mode(
    architecture: Architecture, runtime: RuntimeSpec, mesh: Mesh, *, share_prefixes: bool
) -> ExecutionMode:
    """Falls back from packs, to one document at a time, to the model's own attention."""
    search = _Search(runtime, mesh, Packer(architecture.causal, packing=runtime.packing != "never"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        probe, failure = _build_probe(architecture, runtime, mesh)
        if probe is None:
            mode = search.with_own_attention(None, f"no miniature of it could be checked ({failure})")
        elif architecture.causal and any(mesh.world.gather(probe.sees_ahead())):
            message = "Its tokens see the tokens after them, so it cannot learn to predict those. Use masked-lm."
            raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.training.objective")
        else:
            mode = search.with_packed_attention(probe, share_prefixes=share_prefixes and architecture.causal)
    if architecture.causal and (probe is None or probe.logit_transform is None):
        return replace(mode, notes=[*mode.notes, _WHOLE_LOGITS])
    return mode


def _build_probe(architecture: Architecture, runtime: RuntimeSpec, mesh: Mesh) -> tuple[Probe | None, str | None]:
    probe = None

    def build() -> None:
        nonlocal probe
        probe = Probe(architecture, runtime.disabled_patches)

    failure = first_failure(build, mesh.world)
    return (None, failure) if failure else (probe, None)


@dataclass(frozen=True)
class _Search:
    runtime: RuntimeSpec
    mesh: Mesh
    wanted: Packer
    """Without context parallelism, which is tried last: a model that fails could leave its peers in a collective."""

    def with_packed_attention(self, probe: Probe, *, share_prefixes: bool) -> ExecutionMode:
        def failure_of(packer: Packer) -> str | None:
            return first_failure(partial(_check_packed, probe, packer), self.mesh.world)

        packer, notes = self.wanted, []
        failure = failure_of(packer)
        if failure and packer.packing:
            self._refuse_if_packing_is_required(failure)
            notes.append(f"Training one example at a time: in a pack, {failure}.")
            packer = replace(packer, packing=False)
            failure = failure_of(packer)
        if failure:
            return self.with_own_attention(probe, f"with the packed attention function, {failure}")

        if self.mesh.context.size > 1:
            packer = replace(packer, context_group=self.mesh.context.group)
            if failure := failure_of(packer):
                raise _context_parallel_refused(failure)
        # A module that runs one document at a time would compute the prefix for each one anyway.
        elif share_prefixes and packer.packing and not probe.patches:
            sharing = replace(packer, share_prefixes=True)
            if failure := failure_of(sharing):
                notes.append(f"Prefixes that examples have in common are not shared, because then {failure}.")
            else:
                packer = sharing
        return ExecutionMode(PACKED_ATTENTION, packer, probe, notes)

    def with_own_attention(self, probe: Probe | None, cause: str) -> ExecutionMode:
        self._refuse_if_packing_is_required(cause)
        if self.mesh.context.size > 1:
            raise _context_parallel_refused(cause)
        packer = replace(self.wanted, packing=False)
        notes = [f"Training one example at a time, with the model's own attention: {cause}."]
        if probe is None:
            return ExecutionMode("eager", packer, None, notes)
        for attention in ("eager",) if self.runtime.attention == "eager" else ("sdpa", "eager"):
            if not first_failure(partial(probe.check, attention, packer), self.mesh.world):
                return ExecutionMode(attention, packer, probe, notes)
        # Eager attention is the reference's own, which leaves only the chunked loss to blame.
        probe.logit_transform = None
        return ExecutionMode("eager", packer, probe, notes)

    def _refuse_if_packing_is_required(self, cause: str) -> None:
        if self.runtime.packing == "always":
            message = f"This model cannot be packed exactly: {cause}. Set it to auto."
            raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.runtime.packing")


def _check_packed(probe: Probe, packer: Packer) -> None:
    probe.check(PACKED_ATTENTION, packer)
    if not (probe.variants or probe.patches):
        raise CheckFailed("it never calls transformers' attention interface")


def _context_parallel_refused(cause: str) -> JobError:
    message = (
        f"Context parallelism is not exact for this model: {cause}. "
        "Set it to 1, and lower training.maxLength if the longest example then does not fit."
    )
    return JobError(Reason.MODEL_UNSUPPORTED, message, "spec.runtime.contextParallel")
