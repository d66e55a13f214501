"""Gives a row's columns the names and types that a TRL reward function would get from the datasets library."""

import math
import re
from collections.abc import Mapping
from typing import Any

from finetune_trainer.data.readers.json_values import NumberText
from finetune_trainer.data.readers.rows import normal_name
from finetune_trainer.data.shapes.bookkeeping import is_encoded_image

# As in JSON, a number has no leading zero. So a postal code or an account number stays text.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(rf"{_INTEGER.pattern}(\.[0-9]+)?([eE][-+]?[0-9]{{1,2}})?")
_BOOLEANS = {"true": True, "false": False}


class ColumnTypes(dict[str, set[type]]):
    """Every column of a dataset, with the types that its cells look like in tables, where each cell is text."""

    def add(self, fields: Mapping[str, Any], *, is_table: bool) -> None:
        for name, value in fields.items():
            types = self.setdefault(name, set())
            if is_table and value and isinstance(value, str):
                types.add(_type_of_cell(value))

    def include(self, other: "ColumnTypes") -> None:
        for name, types in other.items():
            self.setdefault(name, set()).update(types)

    def completed(self, fields: Mapping[str, Any], *, is_table: bool) -> dict[str, Any]:
        """Returns a value for every column except `prompt`, which a function gets as `prompts`."""
        values = {name: fields.get(name) for name in self if normal_name(name) != "prompt"}
        if is_table:
            values = {name: self._typed(name, cell) for name, cell in values.items()}
        return {json_value(name.lstrip("\ufeff")): value for name, value in values.items()}

    def _typed(self, name: str, cell: Any) -> Any:
        """Converts a cell of a table. Like pandas, it does so only if the whole column has one type."""
        if not isinstance(cell, str):
            return cell
        if not cell:
            return None
        types = self[name]
        if types == {bool}:
            return _BOOLEANS[cell.lower()]
        if types <= {int, float}:
            return float(cell) if float in types else int(cell)
        return cell


def _type_of_cell(cell: str) -> type:
    if _FLOAT.fullmatch(cell):
        return int if _INTEGER.fullmatch(cell) else float
    return bool if cell.lower() in _BOOLEANS else str


def without_images(value: Any) -> Any:
    """Replaces each image that is given in base64 or as a data URL with None."""
    if isinstance(value, dict):
        return {name: without_images(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(without_images, value))
    return None if isinstance(value, str) and is_encoded_image(value) else value


def json_value(value: Any) -> Any:
    """Returns a value in JSON's own types. Binary data becomes None."""
    if isinstance(value, dict):
        return {json_value(str(name)): json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_value, value))
    if isinstance(value, float | NumberText):
        return float(value) if math.isfinite(float(value)) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, bytes):
        return None
    return str(value).encode(errors="replace").decode()  # JSON may spell half of a surrogate pair, but UTF-8 cannot.
