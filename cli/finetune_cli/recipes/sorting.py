"""Records what becomes of each key of a recipe, and which fields of the spec the keys fill."""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, overload

from pydantic import FiniteFloat, TypeAdapter, ValidationError

T = TypeVar("T")
_SOURCE_FIELDS = ("uri", "columns", "subset", "split")
_EXPECTED: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Kind(Enum):
    CARRIED = "Carried over"
    NOT_NEEDED = "Not needed"
    NOT_EXPRESSIBLE = "Not expressible"


@dataclass(frozen=True)
class Entry:
    """One line of the report. If the recipe leaves the key out, `is_default` is true."""

    key: str
    value: Any
    kind: Kind
    explanation: str
    is_default: bool = False


@dataclass(frozen=True)
class Setting:
    """The value of one field of the spec, and the keys that it came from."""

    value: Any
    section: "Section"
    keys: list[str]
    note: str


@dataclass
class Conversion:
    recipe: Path
    folder: Path
    """The manifest's folder, from which its relative paths are read."""
    gpus: int | None
    settings: dict[str, Setting] = field(default_factory=dict)
    """The settings by their paths under `spec`, such as dataset.mix[0].uri."""
    sources: list["Section"] = field(default_factory=list)
    """The descriptions of the datasets that are trained on."""
    data_folder: Path | None = None
    """The folder of LLaMA-Factory's dataset_info.json."""
    is_plain_text: bool = False
    has_images: bool = False
    turn_end: str | None = None
    """The token that ends each answer, if all rows are chats and their template is known."""

    def value(self, path: str) -> Any:
        return self.settings[path].value if path in self.settings else None

    def spec(self) -> dict[str, Any]:
        spec: dict[Any, Any] = {}
        for path, setting in self.settings.items():
            *parents, name = re.findall(r"\w+", path)
            place = spec
            for parent in parents:
                place = place.setdefault(parent, {})
            place[name] = deepcopy(setting.value)
        if "mix" in spec.get("dataset", ()):
            spec["dataset"]["mix"] = list(spec["dataset"]["mix"].values())
        return spec


@dataclass
class Section:
    """One mapping of a recipe. Where a method takes `keys`, they are separated by spaces.

    A key that nothing sorts counts as not expressible, and a key that was once refused stays refused. So a gap in a
    table can stop a conversion, but cannot lose a setting.
    """

    values: dict[Any, Any]
    conversion: Conversion
    name: str = ""
    """What precedes this section's keys in the report, such as `datasets[0].`."""
    prefix: str = ""
    """If this section describes a dataset, the place of its fields, such as `dataset.mix[0].`."""
    verdicts: dict[Any, tuple[Kind, str]] = field(default_factory=dict)
    children: dict[Any, list["Section"]] = field(default_factory=dict)

    def has(self, key: Any) -> bool:
        return self.values.get(key) not in (None, "", [], {})

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T) -> T: ...
    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """Returns the key's value, or `default` if it is empty. A value of another type is refused.

        Both tools accept a number or a switch that is written as text, such as "1e-4".
        """
        if not self.has(key):
            return default
        value = self.values[key]
        try:
            if kind not in (int, float) or not isinstance(value, bool):
                return _adapter(kind).validate_python(value)
        except ValidationError:
            pass  # It is refused below, in the recipe's terms.
        self.refuse(key, f"must be {_EXPECTED.get(kind, 'a mapping' if kind is dict else 'a list')}")
        return default

    def names(self, key: str) -> list[str]:
        """Reads a list of names, or one text in which commas separate them."""
        if isinstance(self.values.get(key), str):
            return [name.strip() for name in self.values[key].split(",") if name.strip()]
        return self.get(key, list[str], [])

    def carry(self, keys: str, path: str, value: Any, note: str = "") -> None:
        """Fills a field. If the recipe sets none of the keys, the value is the tool's default for the first."""
        given = [key for key in keys.split() if self.has(key)] or keys.split()[:1]
        if all(map(self.is_refused, given)):
            return
        path = self.prefix + path if path.partition(".")[0] in _SOURCE_FIELDS else path
        value = int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
        self.conversion.settings[path] = Setting(value, self, given, note)
        for key in given:
            kind, earlier = self.verdicts.get(key, (None, ""))
            explanation = "; ".join(filter(None, [path, note]))
            is_another = kind == Kind.CARRIED and earlier != explanation
            self._sort(key, Kind.CARRIED, f"{earlier}, {explanation}" if is_another else explanation)

    def note(self, keys: str, note: str) -> None:
        """Adds a remark to the fields that the keys have filled, and to the report's line for the first such key."""
        for path, setting in self.conversion.settings.items():
            if setting.section is self and setting.keys[0] in keys.split():
                self.conversion.settings[path] = replace(setting, note="; ".join(filter(None, [setting.note, note])))
                self._sort(setting.keys[0], Kind.CARRIED, f"{self.verdicts[setting.keys[0]][1]}; {note}")

    def implied(self, keys: str, how: str) -> None:
        """Sorts keys that are honoured without a field of their own."""
        for key in filter(self.has, keys.split()):
            self._sort(key, Kind.CARRIED, how)

    def skip(self, keys: str, why: str) -> None:
        for key in filter(self.has, keys.split()):
            self.verdicts.setdefault(key, (Kind.NOT_NEEDED, why))

    def refuse(self, keys: str, why: str) -> None:
        """Refuses the keys that are set or, if none is, the tool's default for the first."""
        for key in [key for key in keys.split() if self.has(key)] or keys.split()[:1]:
            self._sort(key, Kind.NOT_EXPRESSIBLE, why)

    def is_refused(self, key: str) -> bool:
        return key in self.verdicts and self.verdicts[key][0] == Kind.NOT_EXPRESSIBLE

    def child(self, key: str, values: dict[Any, Any], name: str = "", prefix: str | None = None) -> "Section":
        """Returns the section for a mapping inside a key's value, or in a file that the key names."""
        own_prefix = self.prefix if prefix is None else prefix
        section = Section(values, self.conversion, name or f"{self.name}{key}.", own_prefix)
        self.children.setdefault(key, []).append(section)
        return section

    def walk(self) -> Iterator["Section"]:
        yield self
        for children in self.children.values():
            for child in children:
                yield from child.walk()

    def entries(self) -> Iterator[Entry]:
        for key in self.values | self.verdicts:
            if key in self.verdicts or key not in self.children:
                kind, explanation = self.verdicts.get(key, (Kind.NOT_EXPRESSIBLE, "unknown key"))
                is_default = not self.has(key) and (key not in self.values or kind == Kind.CARRIED)
                name, value = f"{self.name}{key}", self.values.get(key)
                for leaf, content in [(name, value)] if key in self.children else _leaves(name, value):
                    yield Entry(leaf, content, kind, explanation, is_default)
            for child in self.children.get(key, ()):
                yield from child.entries()

    def _sort(self, key: str, kind: Kind, explanation: str) -> None:
        if not self.is_refused(key):
            self.verdicts[key] = kind, explanation


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(FiniteFloat if kind is float else kind)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(f"{name}.{key}", inner)
    elif isinstance(value, list) and any(isinstance(inner, dict) for inner in value):
        for index, inner in enumerate(value):
            yield from _leaves(f"{name}[{index}]", inner)
    else:
        yield name, value
