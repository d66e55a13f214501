"""The kinds of row in a tool's table. The same rows convert a recipe and generate docs/migrating.md."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finetune_cli.recipes.sorting import Kind, Section


@dataclass(frozen=True)
class Carry:
    """One key whose value goes into one field. `default` is given only where the tool's differs from ours."""

    keys: str
    field: str
    kind: type
    default: Any = None
    values: Mapping[Any, Any] | None = None
    """What each of the key's values becomes. Any other value is refused."""
    note: str = ""

    def apply(self, section: Section) -> None:
        value = section.get(self.keys, self.kind, self.default)
        if value is None:
            return
        if self.values is None or value in self.values:
            section.carry(self.keys, self.field, self.values[value] if self.values else value, self.note)
        else:
            section.refuse(self.keys, f"only {', '.join(map(str, self.values))} can be expressed")


@dataclass(frozen=True)
class Derive:
    """Keys that a function reads together. `fields` says in Markdown what it makes of them."""

    keys: str
    fields: str
    apply: Callable[[Section], None]
    tables: Sequence[tuple[str, "Table"]] = ()
    """The tables that the function applies to nested mappings, each with what precedes its keys in the manual."""


@dataclass(frozen=True)
class Skip:
    """Keys that do not change what is learned. If `only` is set, a value must match that regular expression."""

    keys: str
    why: str
    only: str | None = None
    otherwise: str = "this value may change what is learned"

    def apply(self, section: Section) -> None:
        for key in filter(section.has, self.keys.split()):
            value = section.values[key]
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, dict | list) for item in items):
                section.refuse(key, self.otherwise)
            elif self.only is None or all(re.fullmatch(self.only, str(item)[:200], re.IGNORECASE) for item in items):
                section.skip(key, self.why)
            else:
                section.refuse(key, self.otherwise)


@dataclass(frozen=True)
class Refuse:
    """Keys for what cannot be done here. They pass only if they are empty or have a value that `off` matches."""

    keys: str
    why: str
    off: str = "false"

    def apply(self, section: Section) -> None:
        Skip(self.keys, "has no effect with this value", self.off, self.why).apply(section)


@dataclass(frozen=True)
class Nested:
    """Keys whose value is a mapping with a table of its own."""

    keys: str
    table: "Table"

    def apply(self, section: Section) -> None:
        for key in self.keys.split():
            if values := section.get(key, dict):
                apply_table(self.table, section.child(key, values))


@dataclass(frozen=True)
class Options:
    """Keys that do not change what is learned, and may hold mappings. `names` matches the keys known inside those."""

    keys: str
    why: str
    names: str

    def apply(self, section: Section) -> None:
        for key in filter(section.has, self.keys.split()):
            self._sort(section, key)

    def _sort(self, section: Section, key: Any) -> None:
        value = section.values[key]
        if isinstance(value, dict) and value:
            inner = section.child(key, value)
            for name in value:
                if re.fullmatch(self.names, str(name)):
                    self._sort(inner, name)
        elif not (isinstance(value, list) and any(isinstance(item, dict | list) for item in value)):
            section.verdicts[key] = Kind.NOT_NEEDED, self.why


Table = Sequence[Carry | Derive | Skip | Refuse | Nested | Options]


def apply_table(table: Table, section: Section) -> Section:
    for rule in table:
        rule.apply(section)
    for key in (key for rule in table for key in rule.keys.split() if key in section.values):
        if not section.has(key):
            section.verdicts.setdefault(key, (Kind.NOT_NEEDED, "is empty"))
        elif key not in section.children:
            section.verdicts.setdefault(key, (Kind.NOT_EXPRESSIBLE, "does not fit the recipe's other settings"))
    return section
