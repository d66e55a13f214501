"""Edits the base's tokenizer files, changing only the template and the tokens that training affects.

Saving the tokenizer instead would rewrite them in this version's format, which older libraries misread.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from finetune_trainer.data.sources.model_files import PROCESSOR_CONFIG, PROCESSOR_TEMPLATE, TEMPLATE_FOLDER
from finetune_trainer.output.export.settings import with_value

TEMPLATE = "chat_template.jinja"
_SETTINGS = "tokenizer_config.json"
_KEY = "chat_template"
_TOKENIZER = "tokenizer.json"
_ADDED_TOKENS = "added_tokens.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")

Files = dict[str, bytes]


def with_template(files: Files, trained: str, *, is_only_template: bool) -> Files:
    """Writes the trained template to every place where the base has one, since libraries look in different places."""
    own = _own_templates(files)
    is_own = own.get("default", "").splitlines() == trained.splitlines()
    if is_own and not (is_only_template and len(own) > 1):
        return files
    # A server would choose a named template for some requests, such as those with tools.
    files = {name: content for name, content in files.items() if not name.startswith(f"{TEMPLATE_FOLDER}/")}
    holders = [name for name in (_SETTINGS, PROCESSOR_TEMPLATE, PROCESSOR_CONFIG) if _json(files, name).get(_KEY)]
    for name in holders:
        files[name] = with_value(files[name], [_KEY], trained)
    if TEMPLATE in files or _SETTINGS not in holders:
        files[TEMPLATE] = trained.encode()
    return files


def with_edited_templates(files: Files, edit: Callable[[str, str], str]) -> Files:
    """Applies `edit` to every template, wherever a library may look for it. `edit` takes its name and its text."""
    edited = dict(files)
    for name, content in files.items():
        if name == TEMPLATE or (name.startswith(f"{TEMPLATE_FOLDER}/") and name.endswith(".jinja")):
            own_name = "default" if name == TEMPLATE else name.partition("/")[2].removesuffix(".jinja")
            edited[name] = edit(own_name, content.decode()).encode()
        elif name in (_SETTINGS, PROCESSOR_TEMPLATE, PROCESSOR_CONFIG) and (own := _json(files, name).get(_KEY)):
            if isinstance(own, list):
                own = [entry | {"template": edit(entry["name"], entry["template"])} for entry in own]
            else:
                own = {key: edit(key, own[key]) for key in own} if isinstance(own, dict) else edit("default", own)
            edited[name] = with_value(content, [_KEY], own)
    return edited


def with_adapters_template(files: Files, of_base: Files) -> Files:
    """Writes an adapter's template into the base's chat_template.json, which a processor would otherwise prefer."""
    template = _own_templates(files).get("default")
    is_left_over = PROCESSOR_TEMPLATE in files and files[PROCESSOR_TEMPLATE] == of_base.get(PROCESSOR_TEMPLATE)
    if not is_left_over or template == _own_templates(of_base).get("default"):
        return files
    return files | {PROCESSOR_TEMPLATE: with_value(files[PROCESSOR_TEMPLATE], [_KEY], template)}


def with_special_tokens(files: Files, added_tokens: Mapping[int, Any], requested_ids: list[int]) -> Files:
    """Adds the requested tokens to the files. `added_tokens` has all the training tokenizer's added tokens, by id."""
    files = {_SETTINGS: b"{}\n"} | files
    described = {index: {key: getattr(token, key) for key in _TOKEN_FIELDS} for index, token in added_tokens.items()}
    requested = {index: described[index] for index in requested_ids}
    contents = [token["content"] for token in requested.values()]

    def edit(name: str, key: str, value: Any) -> None:
        files[name] = with_value(files[name], [key], value)

    if _TOKENIZER in files:
        listed = {token["id"]: token for token in _json(files, _TOKENIZER)["added_tokens"]}
        # Tokens that only tokenizer_config.json adds must be listed too, or the new ones would be given their ids.
        missing = {index: described[index] for index in described.keys() - listed.keys()}
        listed |= {index: {"id": index, **token} for index, token in (missing | requested).items()}
        edit(_TOKENIZER, "added_tokens", [listed[index] for index in sorted(listed)])
    settings = _json(files, _SETTINGS)
    if "added_tokens_decoder" in settings or _TOKENIZER not in files:
        decoder = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
        decoder = described | decoder | requested
        edit(_SETTINGS, "added_tokens_decoder", {str(index): decoder[index] for index in sorted(decoder)})
    is_version_5 = isinstance(settings.get("extra_special_tokens"), list) and settings["extra_special_tokens"]
    key = "extra_special_tokens" if is_version_5 else "additional_special_tokens"
    known = settings.get(key) or _json(files, _SPECIAL_TOKENS).get(key) or []
    edit(_SETTINGS, key, _extended(known, contents))
    if known := _json(files, _SPECIAL_TOKENS).get("additional_special_tokens"):
        edit(_SPECIAL_TOKENS, "additional_special_tokens", _extended(known, contents))
    if _ADDED_TOKENS in files:
        for index, token in requested.items():
            edit(_ADDED_TOKENS, token["content"], index)
    return files


def with_padding(files: Files, pad_token: str | None, *, side: str) -> Files:
    """Makes the tokenizer pad on the right, and with `pad_token` if one is given. `side` is where it pads now.

    Padding on the left shifts the positions of the tokens, which changes the scores of many models.
    """
    changes = ({"pad_token": pad_token} if pad_token else {}) | ({"padding_side": "right"} if side != "right" else {})
    files = dict(files)
    for key, value in changes.items():
        files[_SETTINGS] = with_value(files.get(_SETTINGS, b"{}"), [key], value)
    if pad_token and _SPECIAL_TOKENS in files:
        files[_SPECIAL_TOKENS] = with_value(files[_SPECIAL_TOKENS], ["pad_token"], pad_token)
    return files


def with_tokenizer_class(files: Files, name: str) -> Files:
    """Names the tokenizer's class, if the base leaves transformers to find it from config.json, as BERT does.

    An adapter has no config.json, so its tokenizer would otherwise load without its special tokens.
    """
    if _json(files, _SETTINGS).get("tokenizer_class"):
        return files
    return files | {_SETTINGS: with_value(files.get(_SETTINGS, b"{}"), ["tokenizer_class"], name)}


def _extended(tokens: list[Any], contents: list[str]) -> list[Any]:
    """Appends the tokens that are missing. An existing entry is either a token's text or an object that holds it."""
    known = {token["content"] if isinstance(token, dict) else token for token in tokens}
    return tokens + [content for content in contents if content not in known]


def _own_templates(files: Files) -> dict[str, str]:
    """Returns the chat templates by name, from the files in which the trainer's tokenizer found them."""
    if TEMPLATE in files:
        named = {name: files[name].decode() for name in files if name.startswith(f"{TEMPLATE_FOLDER}/")}
        return named | {"default": files[TEMPLATE].decode()}
    own = _json(files, _SETTINGS).get(_KEY) or _json(files, PROCESSOR_TEMPLATE).get(_KEY) or ""
    if isinstance(own, list):
        return {entry["name"]: entry["template"] for entry in own}
    return own if isinstance(own, dict) else {"default": own}


def _json(files: Files, name: str) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(files.get(name, b"{}"))
    return content
