"""Generates the tables at the end of docs/migrating.md. `make generate` runs this module."""

import json
from collections.abc import Iterator
from pathlib import Path

from finetune_cli.recipes import common, templates
from finetune_cli.recipes.convert import TOOLS
from finetune_cli.recipes.rules import Carry, Derive, Nested, Options, Refuse, Skip, Table
from finetune_cli.recipes.sorting import Kind

PAGE = Path("docs/migrating.md")
_MARK = "<!-- `make generate` writes the rest of this page from cli/finetune_cli/recipes. -->\n"
_HEADINGS = {Kind.CARRIED: "Becomes", Kind.NOT_NEEDED: "Because", Kind.NOT_EXPRESSIBLE: "Because"}


def updated_page(page: str) -> str:
    lines = ["", "## Templates by name", "", "| Tool | Name | `model.chatTemplate` |", "|---|---|---|"]
    for tool, named in (("axolotl", templates.AXOLOTL), ("LLaMA-Factory", templates.LLAMA_FACTORY)):
        for source in dict.fromkeys(template.source for template in named.values()):
            lines.append(f"| {tool} | {_code([name for name in named if named[name].source == source])} | `{source}` |")
    parts = [(f"Keys of {tool}", [row for row in table if row not in common.TRAINER]) for tool, table in TOOLS.values()]
    for title, table in [*parts, ("Keys of both tools", list(common.TRAINER))]:
        lines += ["", f"## {title}"]
        rows = list(_rows(table))
        for kind, heading in _HEADINGS.items():
            lines += ["", f"| {kind.value} | {heading} |", "|---|---|"]
            for text in dict.fromkeys(text for own, _, text in rows if own == kind):
                keys = [key for own, keys, own_text in rows if (own, own_text) == (kind, text) for key in keys]
                lines.append(f"| {_code(keys)} | {text} |")
    return page[: page.index(_MARK)] + _MARK + "\n".join(lines) + "\n"


def _rows(table: Table, prefix: str = "") -> Iterator[tuple[Kind, list[str], str]]:
    for rule in table:
        keys = [prefix + key for key in rule.keys.split()]
        match rule:
            case Carry():
                default = "" if rule.default is None else f", by default `{json.dumps(rule.default).strip(chr(34))}`"
                choices = f". It takes {_code(list(rule.values))}" if rule.values and rule.kind is str else ""
                yield Kind.CARRIED, keys, f"`{rule.field}`{default}{choices}"
            case Derive():
                yield Kind.CARRIED, keys, rule.fields
                for inner_prefix, inner in rule.tables:
                    yield from _rows(inner, prefix + inner_prefix)
            case Nested():
                yield from _rows(rule.table, f"{keys[0]}.")
            case Skip():
                yield Kind.NOT_NEEDED, keys, rule.why + (" (some values are refused)" if rule.only else "")
            case Options():
                yield Kind.NOT_NEEDED, keys, rule.why
            case Refuse():
                yield Kind.NOT_EXPRESSIBLE, keys, rule.why


def _code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE.write_text(updated_page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
