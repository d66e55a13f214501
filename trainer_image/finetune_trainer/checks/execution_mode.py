"""Finds the fastest way to run a model that still matches stock transformers."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import RuntimeSpec
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.comparison import CheckFailed, first_failure, persistent_failure
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.checks.miniature_check import MiniatureCheck
from finetune_trainer.data.images.families import ImageFamily
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.packing.packer import Packer

_WHOLE_LOGITS = (
    "The chunked loss cannot reproduce this model's head, so whole logits are built, which takes more memory."
)


@dataclass(frozen=True)
class ExecutionMode:
    attention: str
    """PACKED_ATTENTION, or the name of one of transformers' own implementations."""
    packer: Packer
    miniature: MiniatureCheck | None
    """The miniature on which this mode was checked. None if transformers could not run one."""
    notes: list[str] = field(default_factory=list)


def find_execution_mode(
    architecture: Architecture,
    runtime: RuntimeSpec,
    mesh: Mesh,
    *,
    share_prefixes: bool,
    images: ImageFamily | None = None,
) -> ExecutionMode:
    """Returns the fastest mode that passes its check on a miniature.

    It tries packing first, then one document at a time, and last the model's own attention.
    """
    search = _Search(runtime, mesh, Packer(packing=runtime.packing != "never"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        miniature, failure = _build_miniature(architecture, runtime, mesh, images)
        if miniature is not None and _attends_to_later_tokens(miniature, mesh):
            search = replace(search, wanted=replace(search.wanted, causal=False))
        if miniature is None:
            mode = search.with_own_attention(None, f"no miniature of it could be checked ({failure})")
        elif architecture.head.predicts_next_token and not search.wanted.causal:
            message = (
                "This model's attention is bidirectional, so it cannot learn to predict the next token. "
                "Set training.objective to masked-lm."
            )
            raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.training.objective")
        elif images and images.bidirectional and _has_images_beyond_its_window(architecture, images):
            mode = search.with_own_attention(miniature, "an image has more tokens than its sliding window")
        else:
            mode = search.with_packed_attention(miniature, share_prefixes=share_prefixes and search.wanted.causal)
    if architecture.head.predicts_next_token and (miniature is None or miniature.logit_transform is None):
        return replace(mode, notes=[*mode.notes, _WHOLE_LOGITS])
    return mode


def _has_images_beyond_its_window(architecture: Architecture, images: ImageFamily) -> bool:
    """Returns whether an image can have more tokens than the sliding window.

    The kernels' window also limits how far ahead a token attends, which that of stock transformers does not.
    """
    window = architecture.config.get_text_config().sliding_window
    return bool(window and images.max_tokens > window)


def _attends_to_later_tokens(miniature: MiniatureCheck, mesh: Mesh) -> bool:
    return any(mesh.world.all_gather(miniature.attends_to_later_tokens()))


def _build_miniature(
    architecture: Architecture, runtime: RuntimeSpec, mesh: Mesh, images: ImageFamily | None
) -> tuple[MiniatureCheck | None, str | None]:
    miniature = None

    def build() -> None:
        nonlocal miniature
        miniature = MiniatureCheck(architecture, runtime.disabled_patches, images)

    failure = persistent_failure(build, mesh.world)
    return (None, failure) if failure else (miniature, None)


@dataclass(frozen=True)
class _Search:
    runtime: RuntimeSpec
    mesh: Mesh
    wanted: Packer
    """The packer to try first. Context parallelism is tried last, since a rank that raises blocks the others."""

    def with_packed_attention(self, miniature: MiniatureCheck, *, share_prefixes: bool) -> ExecutionMode:
        def failure_of(packer: Packer) -> str | None:
            return first_failure(partial(_check_packed, miniature, packer), self.mesh.world)

        packer, notes = self.wanted, []
        failure = failure_of(packer)
        if failure and packer.packing:
            self._refuse_if_packing_is_required(failure)
            notes.append(f"Training one example at a time: in a pack, {failure}.")
            packer = replace(packer, packing=False)
            failure = failure_of(packer)
        if failure:
            return self.with_own_attention(miniature, f"with the packed attention function, {failure}")

        if self.mesh.context.size > 1:
            packer = replace(packer, context_group=self.mesh.context.group)
            if failure := failure_of(packer):
                raise _context_parallel_refused(failure)
        # A patched module runs one document at a time, so it would recompute the prefix for each one anyway.
        if share_prefixes and packer.packing and not miniature.patches:
            sharing = replace(packer, share_prefixes=True)
            if failure := failure_of(sharing):
                notes.append(f"Common prefixes are computed once per example: with prefix sharing, {failure}.")
            else:
                packer = sharing
        return ExecutionMode(PACKED_ATTENTION, packer, miniature, notes)

    def with_own_attention(self, miniature: MiniatureCheck | None, cause: str) -> ExecutionMode:
        self._refuse_if_packing_is_required(cause)
        if self.mesh.context.size > 1:
            raise _context_parallel_refused(cause)
        packer = replace(self.wanted, packing=False)
        notes = [f"Training one example at a time, with the model's own attention: {cause}."]
        if miniature is None:
            return ExecutionMode("eager", packer, None, notes)
        for attention in ("eager",) if self.runtime.attention == "eager" else ("sdpa", "eager"):
            if not first_failure(partial(miniature.check, attention, packer), self.mesh.world):
                return ExecutionMode(attention, packer, miniature, notes)
        # The stock side of the check also uses eager attention, so only the chunked loss can be at fault.
        miniature.logit_transform = None
        return ExecutionMode("eager", packer, miniature, notes)

    def _refuse_if_packing_is_required(self, cause: str) -> None:
        if self.runtime.packing == "always":
            message = f"This model cannot be packed exactly: {cause}. Set runtime.packing to auto."
            raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.runtime.packing")


def _check_packed(miniature: MiniatureCheck, packer: Packer) -> None:
    miniature.check(PACKED_ATTENTION, packer)
    if not (miniature.variants or miniature.patches):
        raise CheckFailed("it never calls transformers' attention interface")


def _context_parallel_refused(cause: str) -> JobError:
    message = (
        f"Context parallelism is not exact for this model: {cause}. "
        "Set runtime.contextParallel to 1, and lower training.maxLength if the longest example then does not fit."
    )
    return JobError(Reason.MODEL_UNSUPPORTED, message, "spec.runtime.contextParallel")
