"""Writes the generated files. Run it in the root of the repository."""

from pathlib import Path

from finetune_api.crd.files import generated_files

for name, text in generated_files().items():
    Path(name).write_text(text, encoding="utf-8")
