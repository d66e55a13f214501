"""The system prompt that all of a job's chats were trained with, unless a row had its own."""

from pathlib import Path

from finetune_trainer.data.dataset import Dataset, has_chats
from finetune_trainer.data.prepared import TOKENIZER_FOLDER

_FILE = "system_prompt.txt"


def save_shared_system(dataset: Dataset, folder: Path) -> None:
    """Saves the system prompt beside the tokenizer in `folder`, unless the sources of a mix have different ones."""
    systems = {source.spec.system for source in dataset.train if has_chats(source.shapes)}
    if len(systems) == 1 and (system := systems.pop()):
        (folder / TOKENIZER_FOLDER / _FILE).write_bytes(system.encode())


def read_shared_system(tokenizer_dir: Path | None) -> str | None:
    if tokenizer_dir is None or not (tokenizer_dir / _FILE).exists():
        return None
    return (tokenizer_dir / _FILE).read_bytes().decode()
