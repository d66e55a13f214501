"""Refuses malformed layer names, chat templates and slices, without reading the model or the data.

These checks are not validators of the spec, so that a stored job with such a value can still be read and shown.
"""

import re

from finetune_api.chat_templates import TEMPLATE_FIELD, TEMPLATE_NAMES, check_template_address, is_jinja
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.splits import split_terms

_PATTERN = re.compile(r"[\\*+?^$|()\[\]{}]")


def check_literal_fields(spec: FineTuneJobSpec) -> None:
    for name in (spec.lora.target_modules if spec.lora else None) or ():
        if _PATTERN.search(name):
            message = (
                f"{name!r} is a pattern, and patterns are not accepted here; set lora.targetPattern instead, or list "
                "the layers' names or suffixes, such as [q_proj, v_proj]"
            )
            raise JobError(Reason.INVALID_SPEC, message, "spec.lora.targetModules")
    if (template := spec.model.chat_template) and template not in TEMPLATE_NAMES and not is_jinja(template):
        try:
            check_template_address(template)
        except ValueError as error:
            raise JobError(Reason.MODEL_UNSUPPORTED, str(error), TEMPLATE_FIELD) from error
    for field, source in spec.dataset.training_sources().items():
        split_terms(source.split, field)


def refuse_all_linear(spec: FineTuneJobSpec) -> None:
    """Refuses PEFT's keyword `all-linear` as a target module.

    Only a command that does not build the model needs this. The others refuse any name that matches no layer.
    """
    if spec.lora and "all-linear" in (spec.lora.target_modules or ()):
        message = "'all-linear' is not the name of a layer; leave the field out to adapt all linear layers"
        raise JobError(Reason.INVALID_SPEC, message, "spec.lora.targetModules")
