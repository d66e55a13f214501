"""Merges model.configOverrides into the content of a config.json.

The result is passed on as a patch: the top-level keys whose values changed, each with its whole new value. An adapter
has no config.json, so it stores that patch, which `config | patch` applies.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.sources.model_files import CONFIG_PATCH, read_json
from finetune_trainer.data.sources.model_parts import TEXT_CONFIGS, is_tower, nested_sections

Settings = dict[str, Any]

OVERRIDES_FIELD = "spec.model.configOverrides"
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_CONTEXT, _ORIGINAL_CONTEXT = "max_position_embeddings", "original_max_position_embeddings"
_SCALING_KEYS = (
    *("factor", _ORIGINAL_CONTEXT, "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
)
"""The RoPE parameters that belong to one type of scaling, and do not carry over to another."""
_FIXED_KEYS = {
    r"_.*|auto_map|architectures|model_type|configuration_files|custom_pipelines|transformers_\w+|\w*name_or_path"
    r"|\w*_(class|implementation)|quantization_config": "chooses the code or the files that are loaded",
    r"(torch_)?dtype": "follows runtime.precision",
    r"id2label|label2id|num_labels|problem_type": "follows the data's labels",
    r"\w*token_(id|index)": "must agree with the tokenizer",
    r"return_dict|output_(attentions|hidden_states)|is_encoder_decoder": "changes what the model returns",
    r"tie_\w+|(n|num)_((hidden|decoder|encoder|local|routed)_)?(layers?|experts|blocks)": "changes the model's weights",
}
_DEFAULT_CONTEXTS = {"gemma3_text": 131_072}
"""The context of the families whose published configs leave it to their class's default."""
_ABSENT = object()


def config_patch(config: Settings, overrides: Settings | None, inherited: Settings | None = None) -> Settings:
    """Returns the patch that applies the `inherited` patch of an adapter, and then the overrides."""
    if not (overrides or inherited):
        return {}
    if config.get("configuration_files"):
        raise invalid_override("transformers reads this model's config from another file than config.json")
    merged = copy.deepcopy(config | (inherited or {}))
    _refuse_fixed_keys(config, merged, f"the adapter's {CONFIG_PATCH} is refused: ")
    if overrides:
        _merge(merged, language_overrides(overrides))
        _refuse_fixed_keys(config, merged)
    return {key: value for key, value in merged.items() if config.get(key, _ABSENT) != value}


def stored_patch(adapter: UPath | None) -> Settings:
    """Returns the patch with which an adapter was trained."""
    return read_json(adapter / CONFIG_PATCH) if adapter and (adapter / CONFIG_PATCH).exists() else {}


def language_overrides(overrides: Settings) -> Settings:
    """Returns the language model's overrides, which may be written at the top or under a key such as text_config."""
    flat: Settings = {}
    for section in nested_sections(overrides).values():
        flat |= {key: value for key, value in section.items() if not (key in TEXT_CONFIGS and isinstance(value, dict))}
    return flat


def invalid_override(message: str) -> JobError:
    return JobError(Reason.INVALID_SPEC, message, OVERRIDES_FIELD)


def _refuse_fixed_keys(before: Settings, after: Settings, context: str = "") -> None:
    for path in _changed_paths(before, after):
        causes = (cause for key in path for keys, cause in _FIXED_KEYS.items() if re.fullmatch(keys, key))
        if cause := next(
            causes, "belongs to a tower, which is never trained" if any(map(is_tower, path[:-1])) else None
        ):
            raise invalid_override(f"{context}{'.'.join(path)!r:.200} {cause}, so it cannot be overridden")


def _changed_paths(before: Any, after: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if before == after:
        return
    old, new = (own if isinstance(own, dict) else {} for own in (before, after))
    for key in {**old, **new}:
        yield from _changed_paths(old.get(key, _ABSENT), new.get(key, _ABSENT), (*path, key))
    if not (isinstance(before, dict) and isinstance(after, dict)):
        yield path


def _merge(config: Settings, overrides: Settings) -> None:
    """A wrapper may repeat its language model's settings at the top, and transformers then reads those too."""
    *outer, language = nested_sections(config).values()
    plain = {key: value for key, value in overrides.items() if key not in ROPE_KEYS}
    language.update(_merged(language, plain))
    changed = set(plain)
    if rope := _rope_overrides(overrides):
        before = copy.deepcopy(language)
        _merge_rope(language, rope, sets_context=_CONTEXT in plain)
        changed.update(key for key, value in language.items() if before.get(key) != value)
    for section in outer:
        section.update({key: copy.deepcopy(language[key]) for key in changed if key in section})


def _merged(settings: Mapping[str, Any], overrides: Settings) -> Settings:
    merged = dict(settings)
    for key, value in overrides.items():
        old = settings.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            merged[key] = _merged(old, value)
        elif type(value) is int and (type(old) is float or key == "attention_factor"):
            merged[key] = float(value)  # The API server stores 1.0 as 1, which transformers refuses for a float.
        else:
            merged[key] = value
    return merged


def _rope_overrides(overrides: Settings) -> Settings:
    """Returns the RoPE parameters among the overrides, whichever of their names was used."""
    given = [key for key in ("rope_parameters", "rope_scaling") if key in overrides]
    if len(given) > 1:
        raise invalid_override("set rope_parameters or its older name rope_scaling, not both")
    rope = overrides[given[0]] if given else {}
    if not isinstance(rope, dict | None):
        raise invalid_override(f"{given[0]} must be an object, such as {{rope_type: yarn, factor: 4}}")
    theta = {"rope_theta": overrides["rope_theta"]} if "rope_theta" in overrides else {}
    return theta | ({"rope_type": "default"} if rope is None else rope)


def _merge_rope(config: Settings, overrides: Settings, *, sets_context: bool) -> None:
    """Keeps the form that the config has, so that whatever reads the base can also read the export."""
    key = "rope_parameters" if config.get("rope_parameters") and not config.get("rope_scaling") else "rope_scaling"
    rope = dict(config.get(key) or {})
    by_layer_type = {name: own for name, own in overrides.items() if isinstance(own, dict)}
    flat = {name: own for name, own in overrides.items() if name not in by_layer_type}
    if any(isinstance(own, dict) for own in rope.values()):
        # As in transformers, parameters that name no type of layer are for the layers that see the whole context.
        by_layer_type |= {"full_attention": flat | by_layer_type.get("full_attention", {})} if flat else {}
        for name, own in by_layer_type.items():
            if not isinstance(rope.get(name), dict):
                raise invalid_override(f"this model has RoPE parameters for {', '.join(rope):.200}; nest them so")
            rope[name] = _with_scaling(rope[name], own)
        config[key], scaled = rope, [rope[name] for name, own in by_layer_type.items() if _sets_scaling(own)]
    else:
        if by_layer_type:
            raise invalid_override(
                f"this model's config has one set of RoPE parameters; remove {min(by_layer_type)!r:.80}"
            )
        if key == "rope_scaling" and "rope_theta" in flat and "rope_theta" not in rope:
            config.update(_merged(config, {"rope_theta": flat.pop("rope_theta")}))
        if not flat:
            return
        config[key] = _with_scaling(rope, flat)
        scaled = [config[key]] if _sets_scaling(flat) else []
    if not sets_context:
        _extend_context(config, [own for own in scaled if own.get("rope_type", own.get("type")) == "yarn"])


def _sets_scaling(overrides: Settings) -> bool:
    return not overrides.keys().isdisjoint(("rope_type", "type", "factor", _ORIGINAL_CONTEXT))


def _with_scaling(rope: Settings, overrides: Settings) -> Settings:
    old_type, new_type = (own.get("rope_type", own.get("type")) for own in (rope, overrides))
    if new_type not in (None, old_type):
        rope = {key: value for key, value in rope.items() if key not in _SCALING_KEYS}
    merged = _merged(rope, overrides)
    if new_type is not None:
        merged |= {key: new_type for key in ("rope_type", "type") if key in merged or key == "rope_type"}
    return merged


def _extend_context(config: Settings, yarns: list[Settings]) -> None:
    """Sets the context to what YaRN reaches. The old one is stated too, as the frequencies are computed from it."""
    if not yarns:
        return
    context, lengths = config.get(_CONTEXT) or _DEFAULT_CONTEXTS.get(str(config.get("model_type"))), []
    for rope in yarns:
        original, factor = rope.setdefault(_ORIGINAL_CONTEXT, context), rope.get("factor", 0)
        if (
            type(original) is not int
            or type(factor) not in (int, float)
            or not 1 <= factor <= original * factor < 2**31
        ):
            raise invalid_override(f"yarn needs a factor of at least 1, and a whole number as {_ORIGINAL_CONTEXT}")
        lengths.append(int(original * factor))
    config[_CONTEXT] = min(lengths)
