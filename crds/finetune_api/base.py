"""The conventions that all API models share."""

from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class ApiModel(BaseModel):
    """Fields are snake_case in Python and camelCase in JSON. `kubectl explain` shows each field's docstring."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
    )

    def to_wire(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def cel_rules(*rules: tuple[str, str]) -> dict[str, Any]:
    """Returns the schema extras that make the API server enforce each (CEL expression, message) rule."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}
