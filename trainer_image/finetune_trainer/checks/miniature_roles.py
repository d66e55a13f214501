"""Carries a job's choice of trained weights over to a miniature, which has fewer layers than the real model."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from finetune_trainer.model.frozen_weights import with_tied_names
from finetune_trainer.model.lora_targets import for_miniature
from finetune_trainer.model.roles import Adapted, Role, Trained

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def miniature_role(role: Role, model: Any) -> Role:
    """Whatever is frozen or trained in full in any layer is so in the first one, so the check meets both cases."""
    if isinstance(role, Adapted):
        whole = _first_alike(role.lora.train_modules or (), (path for path, _ in model.named_modules()))
        return replace(role, lora=for_miniature(role.lora).model_copy(update={"train_modules": whole or None}))
    if not (isinstance(role, Trained) and role.frozen):
        return role
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    frozen = _first_alike(role.frozen, names)
    # A hybrid's miniature may have each kind of layer only once, and some weight must be left to check.
    if len(with_tied_names(model, frozen)) == len(names):
        frozen = [name for name in frozen if not _NUMBER.search(name)]
    return Trained(frozen)


def _first_alike(chosen: Iterable[str], names: Iterable[str]) -> list[str]:
    """Returns, for each chosen name, the first of `names` that differs from it only in its numbers."""
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(_NUMBER.sub("#", name), name)
    forms = {_NUMBER.sub("#", name) for name in chosen}
    return [name for form, name in first.items() if form in forms]
