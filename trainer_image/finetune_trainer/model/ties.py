"""Determines and corrects whether the head is tied to the embedding.

The config is not reliable. transformers leaves the two untied if the files hold different weights, but both
`resize_token_embeddings` and PEFT trust the config, and would then overwrite the head with the embedding.
"""

from typing import Any

from torch import nn

TIE_SETTING = "tie_word_embeddings"


def has_own_head(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is not model.get_input_embeddings().weight


def token_table_names(model: Any) -> list[str]:
    """Returns the names of the embedding's weight and of the language head's, if the model has one."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return [f"{path}.weight" for path, module in model.named_modules() if module in tables]


def config_ties_embeddings(config: Any) -> bool:
    return bool(getattr(config, TIE_SETTING, False))


def peft_sees_tie(model_class: Any, config: Any) -> bool:
    """Returns whether the outermost class and config both declare the tie, which PEFT needs to follow it.

    Kosmos-2.5, for example, declares it only in its submodels.
    """
    return config_ties_embeddings(config) and model_class._tied_weights_keys is not None


def declare_tie_for_peft(model: Any) -> None:
    """Declares a tied head on the outermost model, so that PEFT follows the tie.

    Once the model has a mapping of tied keys, even an empty one, PEFT also reads those of its submodels.
    """
    setattr(model.config, TIE_SETTING, True)
    if model._tied_weights_keys is None:
        model._tied_weights_keys = {}


def was_untied(model: Any, base_config: Any) -> bool:
    return config_ties_embeddings(base_config) and not config_ties_embeddings(model.config)


def untie_head(model: Any) -> None:
    """Gives the head a parameter of its own if it has none, and makes the model's config say so."""
    if not has_own_head(model):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    for config in (model.config, model.config.get_text_config()):
        if config_ties_embeddings(config):
            setattr(config, TIE_SETTING, False)


def keep_own_head(model: Any) -> None:
    """Corrects the config of a model that was loaded untied although the config says tied."""
    if config_ties_embeddings(model.config) and _would_tie_head(model) and has_own_head(model):
        untie_head(model)


def _would_tie_head(model: Any) -> bool:
    """Returns whether the config's tie setting ties the head. Some models use it only for ties between layers."""
    names = set(token_table_names(model))
    return any({*tie} == names for tie in model.get_expanded_tied_weights_keys(all_submodels=True).items())
