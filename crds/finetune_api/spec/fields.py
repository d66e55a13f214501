"""What each spec field declares about itself: when it may be edited, and what it affects.

A field carries one `Edit` and one `Affects` in its annotation. The CRD's edit rules, the comparison before a resume and
the keys of prepared data and of stored scores follow from those, so a new field needs no entry anywhere else.

A field's default must mean what a manifest without the field has always meant, and must never change: pods and cache
keys leave out the fields that are at their defaults.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any, get_args

from pydantic import BaseModel


class Edit(Enum):
    """When the API server accepts a change to the field."""

    NEVER = auto()
    WHILE_IDLE = auto()
    """The field may change while the job is Pending or Suspended."""
    ALWAYS = auto()


class Affects(Flag):
    """What depends on the field's value."""

    NOTHING = 0
    """The field affects neither the tokens nor, beyond rounding, the trained weights."""
    SOURCE = auto()
    """The field says where the model or the data is read from. A resume compares their content, so files may move."""
    TOKENS = auto()
    """The field affects the tokenized examples.

    A new value prepares the data again, and a resume needs the same examples.
    """
    RESULT = auto()
    """The field affects what is learned from the examples. A resume needs the same value."""


@dataclass(frozen=True)
class SpecField:
    path: tuple[str, ...]
    """The field's keys in a manifest, such as ("training", "maxLength")."""
    edit: Edit
    affects: Affects

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def value_in(self, spec: dict[str, Any]) -> Any:
        """Returns the field's value in a spec that was dumped as JSON, or None if it is absent."""
        *sections, key = self.path
        for section in sections:
            spec = spec.get(section) or {}
        return spec.get(key)


def spec_fields(model: type[BaseModel], parents: tuple[str, ...] = ()) -> Iterator[SpecField]:
    """Yields every declared field. A declaration on an object, such as `pod`, covers everything inside it."""
    for name, field in model.model_fields.items():
        path = (*parents, field.alias or name)
        edit = next((mark for mark in field.metadata if isinstance(mark, Edit)), None)
        affects = next((mark for mark in field.metadata if isinstance(mark, Affects)), None)
        section = _section_type(field.annotation)
        if edit is not None and affects is not None:
            yield SpecField(path, edit, affects)
        elif section and edit is None and affects is None:
            yield from spec_fields(section, path)
        else:
            raise TypeError(f"spec.{'.'.join(path)} must be annotated with both an Edit and an Affects")


def settings_of(spec: BaseModel, affecting: Affects) -> dict[str, Any]:
    """Returns the values, by dotted name, of the fields that affect any of `affecting`.

    Unlike `non_default_settings` it includes defaults, so it can tell `lora: {}` from no LoRA.
    """
    return _values(spec, affecting, spec.model_dump(mode="json"))


def non_default_settings(spec: BaseModel, affecting: Affects) -> dict[str, Any]:
    """Returns the non-default values, by dotted name, of the fields that affect any of `affecting`."""
    return _values(spec, affecting, spec.model_dump(mode="json", exclude_defaults=True))


def _values(spec: BaseModel, affecting: Affects, dumped: dict[str, Any]) -> dict[str, Any]:
    values = {field.name: field.value_in(dumped) for field in spec_fields(type(spec)) if field.affects & affecting}
    return {name: value for name, value in values.items() if value is not None}


def _section_type(annotation: Any) -> type[BaseModel] | None:
    """Returns the model class of an annotation such as `Section` or `Section | None`, or None if it has none."""
    members = get_args(annotation)
    candidates = members if type(None) in members else (annotation,)
    return next((member for member in candidates if isinstance(member, type) and issubclass(member, BaseModel)), None)
