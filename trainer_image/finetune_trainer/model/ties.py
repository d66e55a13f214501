"""Whether the head shares its weight with the embedding.

The config does not settle that. transformers leaves the two apart if the files hold different tables, but both
`resize_token_embeddings` and PEFT believe the config, and would then overwrite the head with the embedding.
"""

from typing import Any

from torch import nn

TIE_SETTING = "tie_word_embeddings"


def has_own_head(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is not model.get_input_embeddings().weight


def claims_tie(config: Any) -> bool:
    return bool(getattr(config, TIE_SETTING, False))


def states_tie(model_class: Any, config: Any) -> bool:
    """PEFT follows a tie only if the outermost class and config state it, which Kosmos-2.5's leave to their parts."""
    return claims_tie(config) and model_class._tied_weights_keys is not None


def state_tie(model: Any) -> None:
    """Makes PEFT follow the tie of a model whose head is tied. Given a mapping, it also reads those of the parts."""
    setattr(model.config, TIE_SETTING, True)
    if model._tied_weights_keys is None:
        model._tied_weights_keys = {}


def was_untied(model: Any, base_config: Any) -> bool:
    return claims_tie(base_config) and not claims_tie(model.config)


def untie_head(model: Any) -> None:
    """Gives the head a parameter of its own if it has none, and makes the model's config say so."""
    if not has_own_head(model):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    for config in (model.config, model.config.get_text_config()):
        if claims_tie(config):
            setattr(config, TIE_SETTING, False)


def keep_own_head(model: Any) -> None:
    """Corrects the config of a model that was loaded untied although the config says tied."""
    if claims_tie(model.config) and _would_tie_head(model) and has_own_head(model):
        untie_head(model)


def _would_tie_head(model: Any) -> bool:
    """Some models use the setting for other ties only, such as those between their layers."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    names = {f"{path}.weight" for path, module in model.named_modules() if module in tables}
    return any({*tie} == names for tie in model.get_expanded_tied_weights_keys(all_submodels=True).items())
