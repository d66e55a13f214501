"""Lists the kinds of file that are copied from a model's folder into an export. Any other file may be private."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePosixPath

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.links import stays_inside
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.data.sources import model_files
from finetune_trainer.data.sources.model_files import ALL_PROCESSOR_FILES, CONFIG, MODEL_FIELD, OMNI_VOICES

_RARE_FILES = {
    *("bpe.codes", "byte_maps.json", "dict.txt", "emoji.json", "entity_vocab.json", "normalizer.json"),
    *("prophetnet.tokenizer", "source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("word_pronunciation.json", "word_shape.json", "audio_tokenizer_config.json", OMNI_VOICES),
}
"""The other names that transformers' tokenizers and processors read."""
_FOR_ONE_VERSION = re.compile(r"(config|tokenizer)(\.\d+)+\.json")
_LICENCE = re.compile(
    r"(?!(?i:.*key))"
    r"([\w .-]*(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)([\w -]|\.\d)*"
    r"|(?i:licen[cs]e|notice|copying|copyright|use_policy))"
    r"(?i:\.(md|txt|rst|pdf|html|apache|mit|model|code))?"
)
_PLUGIN = re.compile(r"(\w+_(tool|toolcall|tool_call|reasoning)_parser|custom_generate/generate)\.py")
"""Code that no `auto_map` names: parsers for vLLM, and a decoding method for transformers."""
_USUAL_CODE = re.compile(r"(configuration|modeling|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py")
_WITH_AUTO_MAP = (CONFIG, "tokenizer_config.json", *ALL_PROCESSOR_FILES)
_CLASS_REFERENCE = re.compile(r'"([\w./-]+)\.\w+"')
_AUTO_MAP = re.compile(r'"auto_map"\s*:\s*(\{[^}]*|\[[^\]]*)')
_IMPORT = re.compile(r"^[ \t]*((?:from[ \t]+[\w.]+[ \t]+)?import\b[ \t]*(?:\([^)]*\)|.*))", re.MULTILINE)
_QUOTED_NAME = re.compile(r"""["'/]([\w.-]+\.\w+)(?=["'])""")
_CONTENT_HASH = re.compile(r"[0-9a-f]{30,}")


def is_known(name: str) -> bool:
    """Whether its name alone shows a file to be a model's settings, tokenizer, licence or plugin."""
    patterns = (_FOR_ONE_VERSION, _LICENCE, _PLUGIN)
    return is_settings_file(name) or name in _RARE_FILES or any(pattern.fullmatch(name) for pattern in patterns)


def is_settings_file(name: str) -> bool:
    """Returns whether training may change this file, as it may the config and the tokenizer's and processor's files."""
    return name in ALL_PROCESSOR_FILES or bool(model_files.settings_files([name], code=False))


def known_files(folder: UPath, names: Collection[str]) -> list[str]:
    """Returns the files with known names, the modules in `auto_map`, and the files that this code imports or names."""

    def text_of(name: str) -> str:
        return (folder / name).read_bytes().decode(errors="replace")

    maps = (found for name in _WITH_AUTO_MAP if name in names for found in _AUTO_MAP.findall(text_of(name)))
    modules = {f"{module}.py" for found in maps for module in _CLASS_REFERENCE.findall(found)}
    known = {name for name in names if is_known(name) or name in modules}
    unread = [name for name in known if name.endswith(".py")]
    while unread:
        found = set(filter(_is_used_by(text_of(unread.pop())), names)) - known
        known |= found
        unread += [name for name in found if name.endswith(".py")]
    refuse_stray_links(folder, known)
    return sorted(known)


def _is_used_by(code: str) -> Callable[[str], bool]:
    imported = {word for statement in _IMPORT.findall(code) for word in re.findall(r"\w+", statement)}
    quoted = set(_QUOTED_NAME.findall(code))

    def is_used(name: str) -> bool:
        path = PurePosixPath(name)
        module = path.parent.name if path.name == "__init__.py" else path.stem
        return path.name in quoted or (path.suffix == ".py" and module in imported)

    return is_used


def refuse_stray_links(folder: UPath, names: Iterable[str]) -> None:
    """Refuses symlinks out of the model's folder, since a link named LICENSE could leak any file into an export.

    Models are often assembled from links, so two targets are allowed: a file that is named by its hash, as in the hub's
    cache, and a file with the same name as the link. That name must be a usual one, since a model's code can ask for
    any.
    """
    if not is_local(folder):
        return
    real_folder = os.path.realpath(folder.path)
    for name in sorted(names):
        target = PurePosixPath(os.path.realpath((folder / name).path))
        is_usual = is_known(name) or name in model_files.ADAPTER_SETTINGS or _USUAL_CODE.fullmatch(name)
        is_alike = (is_usual and target.name == PurePosixPath(name).name) or _CONTENT_HASH.fullmatch(target.name)
        if not (is_alike or stays_inside(str(target), real_folder)):
            problem = f"{name!r} is a link to {str(target)!r}, outside the model's folder, and would be exported"
            raise JobError(Reason.MODEL_UNSUPPORTED, f"{problem}; replace it with a copy, or delete it", MODEL_FIELD)
