"""Each spec field declares when it may be edited and what it affects."""

from typing import Annotated

import pytest

from finetune_api.base import ApiModel
from finetune_api.crd.definition import FIXED, FIXED_WHILE_ACTIVE, fields_with
from finetune_api.spec.fields import Affects, Edit, spec_fields
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.training import TrainingSpec


def test_every_field_of_the_spec_is_declared():
    assert {field.path[0] for field in spec_fields(FineTuneJobSpec)} == {
        field.alias for field in FineTuneJobSpec.model_fields.values()
    }


@pytest.mark.parametrize(
    "annotation", [int, list[ApiModel], Annotated[int, Edit.NEVER], Annotated[int, Affects.NOTHING]]
)
def test_a_field_that_does_not_say_both_is_refused(annotation):
    class Training(TrainingSpec):
        beta: annotation = None

    class Spec(FineTuneJobSpec):
        training: Training | None = None

    with pytest.raises(TypeError, match=r"spec\.training\.beta"):
        list(spec_fields(Spec))


def test_what_may_be_edited():
    output = ("output.uri", "output.merged", "output.select")
    fixed = ("model", "teacher", "dataset", *output, "lora", "training", "graders", "code", "generation")
    assert fixed == FIXED
    assert FIXED_WHILE_ACTIVE == ("resources", "runtime", "pod")


def test_a_section_with_mixed_edit_rules_gets_a_rule_for_each_field():
    class Training(TrainingSpec):
        patience: Annotated[int, Edit.ALWAYS, Affects.NOTHING] = 0

    class Spec(FineTuneJobSpec):
        training: Training = Training()

    fixed = fields_with(Edit.NEVER, Spec)

    assert {"model", "training.seed"} <= set(fixed)
    assert {"training", "training.patience"}.isdisjoint(fixed)
