"""The image processor's settings in a model's files, which may hold them in two places.

transformers 5 nests them in processor_config.json and looks there first. Earlier versions know only
preprocessor_config.json. Both are kept in step, so that every library makes the same pixels.
"""

import json
from collections.abc import Mapping
from typing import Any

from finetune_trainer.data.images.families import FAMILIES
from finetune_trainer.data.sources.model_files import (
    ALL_PROCESSOR_FILES,
    CONFIG,
    IMAGE_PROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    parse_json_object,
)

_NESTED = "image_processor"


def image_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    return dict(_json(files, PROCESSOR_CONFIG).get(_NESTED) or _json(files, IMAGE_PROCESSOR_CONFIG))


def with_image_settings(files: Mapping[str, bytes], changes: Mapping[str, Any]) -> dict[str, bytes]:
    changed, outer = dict(files), _json(files, PROCESSOR_CONFIG)
    settings = image_settings(files) | dict(changes)
    if _NESTED in outer:
        changed[PROCESSOR_CONFIG] = _written(outer | {_NESTED: settings})
    if IMAGE_PROCESSOR_CONFIG in files:
        changed[IMAGE_PROCESSOR_CONFIG] = _written(_json(files, IMAGE_PROCESSOR_CONFIG) | settings)
    return changed


def adapter_processor_files(of_base: Mapping[str, bytes], of_adapter: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the adapter's processor files, plus updated copies of any of the base's that would contradict them."""
    own = {name: of_adapter[name] for name in ALL_PROCESSOR_FILES if name in of_adapter}
    if not own or _json(of_base, CONFIG).get("model_type") not in FAMILIES:
        return own
    settings = image_settings(own) or image_settings(of_base)
    files = {**of_base, **own}
    outer = _json(files, PROCESSOR_CONFIG)
    if outer.get(_NESTED, settings) != settings:
        own[PROCESSOR_CONFIG] = _written(outer | {_NESTED: settings})
    is_stale = IMAGE_PROCESSOR_CONFIG in files and IMAGE_PROCESSOR_CONFIG not in own
    if (is_stale and _json(files, IMAGE_PROCESSOR_CONFIG) != settings) or (settings and not image_settings(files)):
        processor_class = {key: value for key, value in outer.items() if key == "processor_class"}
        own[IMAGE_PROCESSOR_CONFIG] = _written(settings | processor_class)
    return own


def _json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    return parse_json_object(files.get(name, b"{}"), name)


def _written(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=2).encode() + b"\n"
