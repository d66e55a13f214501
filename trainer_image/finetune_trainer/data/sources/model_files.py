"""Which of a model's files are needed, and what its weight files hold."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.paths import is_confined
from finetune_api.reasons import Reason

MODEL_FIELD = "spec.model.uri"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
PICKLE = "pytorch_model.bin"
PICKLE_INDEX = "pytorch_model.bin.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CLASSIFIER_CONFIG = "classifier_config.json"
"""The labels and the pad token of an adapter's sequence-classification head, for which PEFT has no place."""
CONFIG_PATCH = "config_overrides.json"
"""The top-level values that an adapter needs in place of those in its base's config.json."""
ADAPTER_SETTINGS = (ADAPTER_CONFIG, CLASSIFIER_CONFIG, CONFIG_PATCH)
BASE_HASHES = "base_hashes.json"
"""The hashes of an adapter's base. It is a separate file because PEFT warns of unknown keys in adapter_config.json."""
TEMPLATE_FOLDER = "additional_chat_templates"
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_CONFIG = "processor_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_FILES = (IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG)
"""The files that decide how images become pixel tensors."""
ALL_PROCESSOR_FILES = (*PROCESSOR_FILES, "video_preprocessor_config.json")
OMNI_VOICES = "spk_dict.pt"
"""The speaker file without which Qwen2.5-Omni does not load."""
MAX_COMPANION_BYTES = 128 * 2**20
BLOCK = re.compile(r".*?\.\d+\.")
"""The start of a tensor's name, up to its layer's number."""

MAX_HEADER_BYTES = 100_000_000
_VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "vocab.bpe"),
    *("*.model", "tokenizer.model.v*", "*.tiktoken"),
)
_SETTINGS = (
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    PROCESSOR_TEMPLATE,
)
_OTHER_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|ckpt|h5|keras|msgpack|ot|onnx|onnx_data|gguf|ggml|tflite|mlmodel|npz|pkl|nemo|distcp)"
    r"(\.index(\.\w+)?\.json)?"
)
_NAMED_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/[^/]+\.jinja")


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes are in a safetensors file."""

    file: UPath
    dtype: str
    shape: list[int]
    start: int
    end: int


class IsAdapter(JobError):
    """A folder that was opened as a whole model holds an adapter."""


def block_of(name: str) -> str:
    """Returns the start of a tensor's name up to its layer's number, or an empty string outside the blocks."""
    block = BLOCK.match(name)
    return block[0] if block else ""


def is_adapter(files: Collection[str]) -> bool:
    """Returns whether the files are an adapter's. Some tools save the base's config.json beside an adapter."""
    has_weights = any(name in files for name in (WEIGHTS, WEIGHT_INDEX, PICKLE, PICKLE_INDEX))
    return ADAPTER_CONFIG in files and not (has_weights and CONFIG in files)


def require_config(files: Collection[str]) -> None:
    if is_adapter(files):
        message = "the adapter's base is an adapter too; name a full model in its base_model_name_or_path"
        raise IsAdapter(Reason.MODEL_UNSUPPORTED, message, MODEL_FIELD)
    if CONFIG not in files:
        if any(name.endswith(".gguf") for name in files):
            raise unsupported("GGUF files cannot be trained; name the model that they were made from")
        raise JobError(Reason.MODEL_NOT_FOUND, f"found no {CONFIG}; name a folder saved by transformers", MODEL_FIELD)


def small_files(files: Collection[str], *, code: bool) -> list[str]:
    """Returns the config, tokenizer and template files, and with `code` also the model's Python files."""
    require_config(files)
    return settings_files(files, code=code)


def settings_files(files: Collection[str], *, code: bool) -> list[str]:
    """Works like `small_files`, for a folder that need not be a whole model."""
    patterns = (*_SETTINGS, *_VOCABULARIES, *(["*.py"] if code else []))
    templates = list(filter(_NAMED_TEMPLATE.fullmatch, files))
    top_level = [name for name in files if "/" not in name]
    return sorted(templates + [name for name in top_level if any(fnmatchcase(name, pattern) for pattern in patterns)])


def possible_companions(sizes: Mapping[str, int]) -> list[str]:
    """Returns the files that an export may copy from its base: all but the model card, hidden files and weights.

    Weights in another format would be the untuned ones, and some servers prefer them to the tuned ones.
    """

    def is_copied(name: str) -> bool:
        is_weights = _OTHER_WEIGHTS.fullmatch(name) and name != OMNI_VOICES
        is_left_out = "/" in name or name.startswith(".") or name.lower() == "readme.md"
        return not (is_weights or is_left_out) and sizes[name] <= MAX_COMPANION_BYTES

    return sorted({*settings_files(sizes, code=False), *filter(is_copied, sizes)})


def has_tokenizer(files: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in files for pattern in (*_VOCABULARIES, "tokenizer_config.json"))


def weights_entry(files: Collection[str]) -> str:
    """Returns the single weight file or the index of several, trying the names in the same order as transformers."""
    for name in (WEIGHTS, WEIGHT_INDEX, PICKLE, PICKLE_INDEX):
        if name in files:
            return name
    raise JobError(Reason.MODEL_NOT_FOUND, f"found neither {WEIGHTS} nor {WEIGHT_INDEX} nor {PICKLE}", MODEL_FIELD)


def has_pickles(files: Collection[str]) -> bool:
    return weights_entry(files) in (PICKLE, PICKLE_INDEX)


def weight_files(files: Collection[str], get: Callable[[str], UPath]) -> list[str]:
    """Returns the weight files that transformers would load, without other copies of the same weights."""
    entry = weights_entry(files)
    if entry in (WEIGHTS, PICKLE):
        return [entry]
    weight_map = read_json(get(entry)).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(
        type(name) is str and is_confined(name) for name in weight_map.values()
    ):
        raise damaged(entry, "names a file that is not inside the model's folder")
    shards = sorted(set(weight_map.values()))
    if missing := [name for name in shards if name not in files]:
        message = f"{len(missing)} of {len(shards)} weight files are missing: {', '.join(missing[:3])}"
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)
    return shards


def read_json(file: UPath) -> dict[str, Any]:
    return parse_json_object(file.read_bytes(), file.name)


def parse_json_object(content: bytes, name: str) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except ValueError as error:
        raise damaged(name, f"is not JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise damaged(name, "is not a JSON object")
    return parsed


def read_tensors(file: UPath) -> dict[str, StoredTensor]:
    """Reads the header of a safetensors file."""
    size = int.from_bytes(read_range(file, 0, 8), "little")
    data_start, tensors = 8 + size, {}
    try:
        header = json.loads(read_range(file, 8, 8 + size) if size <= MAX_HEADER_BYTES else b"")
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            tensors[name] = StoredTensor(file, entry["dtype"], entry["shape"], data_start + start, data_start + end)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise damaged(file.name, "is not a safetensors file; it may be a Git LFS pointer") from error
    return tensors


def read_range(file: UPath, start: int, end: int) -> bytes:
    return bytes(file.fs.cat_file(file.path, start=start, end=end))


def unsupported(message: str) -> JobError:
    return JobError(Reason.MODEL_UNSUPPORTED, message, MODEL_FIELD)


def damaged(name: str, problem: str) -> JobError:
    return JobError(Reason.MODEL_NOT_FOUND, f"{name} {problem}; copy the model again", MODEL_FIELD)
