"""Applies the right tool's table to a recipe."""

from dataclasses import dataclass
from pathlib import Path

from finetune_api.errors import JobError
from finetune_api.manifest_errors import invalid, validated
from finetune_cli.recipes import axolotl, llama_factory
from finetune_cli.recipes.reading import read_mapping
from finetune_cli.recipes.rules import apply_table
from finetune_cli.recipes.sorting import Conversion, Entry, Kind, Section

TOOLS = {"base_model": ("axolotl", axolotl.TABLE), "model_name_or_path": ("LLaMA-Factory", llama_factory.TABLE)}
"""Each tool's name and table, by the key with which its recipes name their model."""


@dataclass(frozen=True)
class Converted:
    tool: str
    conversion: Conversion
    entries: list[Entry]

    def of_kind(self, kind: Kind) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]


def convert(recipe: Path, folder: Path, gpus: int | None) -> Converted:
    """Converts a recipe for a manifest in `folder`. `gpus` is the number of GPUs on which the recipe ran."""
    overridden: list[str] = []
    values = read_mapping(recipe, overridden)
    key = next((key for key in TOOLS if key in values), None)
    if key is None:
        raise invalid(f"{recipe} is no recipe of axolotl or LLaMA-Factory, since it has no {' or '.join(TOOLS)}")
    tool, table = TOOLS[key]
    conversion = Conversion(recipe, folder.absolute(), gpus)
    section = apply_table(table, Section(values, conversion))
    _refuse_invalid_values(conversion)
    repeated = [Entry(place, None, Kind.NOT_NEEDED, "a later line overrides it") for place in overridden]
    return Converted(tool, conversion, [*section.entries(), *repeated])


def _refuse_invalid_values(conversion: Conversion) -> None:
    """Blames each value that the spec does not allow on the keys that it came from, and leaves its field out."""
    while True:
        spec = conversion.spec()
        for name in ("model", "dataset", "output"):  # A missing address would hide every other error.
            if not {"uri", "mix"} & spec.setdefault(name, {}).keys():
                spec[name]["uri"] = "missing"
        try:
            validated(spec)
        except JobError as error:
            paths = [path for path in conversion.settings if f"{error.field}[".startswith(f"spec.{path}[")]
            if not paths:
                return  # No single key is at fault, so the error is raised when the manifest is written.
            setting = conversion.settings.pop(paths[0])
            setting.section.refuse(" ".join(setting.keys), f"{paths[0]}: {error.message.splitlines()[0]}")
        else:
            return
