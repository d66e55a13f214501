"""The modules that LoRA trains in full, which PEFT calls `modules_to_save`.

PEFT trains a copy of each and keeps the original. Here they are trained in place, which gives the same model as long as
no other module shares their weights. So a head that is tied to the embedding is untied first, as PEFT's copy is.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.model.heads.modules import head_modules
from finetune_trainer.model.parameters import Slot, named_slots
from finetune_trainer.model.stock_names import StockNames, is_within
from finetune_trainer.model.ties import has_own_head, token_table_names, untie_head

MODULES_FIELD = "spec.lora.trainModules"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def resolved_modules(names: Iterable[str], inherited: Iterable[str], model: Any, stock: StockNames) -> list[str]:
    """Returns the paths of the outermost modules to train, apart from a sequence head, which is always trained.

    `inherited` are the `modules_to_save` of the adapter that the job continues. PEFT lets those match nothing.
    """

    def named(name: str) -> list[str]:
        return [path for known, path in stock.modules.items() if f".{known}".endswith(f".{name}")]

    def has_weights(path: str) -> bool:
        return next(model.get_submodule(path).parameters(), None) is not None

    paths = {path for name in inherited for path in named(name) if not is_within(path, stock.towers)}
    for name in names:
        own = stock.to_train(named(name), MODULES_FIELD)
        if not any(map(has_weights, own)):
            endings = (own.split(".")[-2] for own, _ in model.named_parameters(remove_duplicate=False) if "." in own)
            known = ", ".join(dict.fromkeys(endings))
            raise _invalid(f"no module with weights is named {name!r}; choose from {known:.400}")
        paths.update(own)
    heads = head_modules(model)
    chosen = [
        path
        for path, _ in model.named_modules()
        if path in paths and has_weights(path) and not is_within(path, {*paths - {path}, *heads})
    ]
    _check_modules(chosen, model)
    return chosen


def _check_modules(paths: list[str], model: Any) -> None:
    owners: dict[nn.Parameter, dict[str, str | None]] = defaultdict(dict)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[parameter][name] = next((path for path in paths if name.startswith(f"{path}.")), None)
    for by_name in owners.values():
        if len(set(by_name.values())) > 1 and not by_name.keys() <= set(token_table_names(model)):
            raise _invalid(
                f"{' and '.join(list(by_name)[:2])} are one weight; name a module that holds both, or neither"
            )
    for path in paths:
        module = model.get_submodule(path)
        if isinstance(module, _CONTAINERS):
            raise _invalid(f"{path} is only a list of modules, which PEFT cannot save; name those in it")
        if buffers := module.state_dict().keys() - dict(module.named_parameters(remove_duplicate=False)).keys():
            raise _invalid(f"{path} also holds the buffer {min(buffers)}, which cannot be trained; name its layers")


def weight_names(model: nn.Module, paths: Collection[str] | None) -> list[str]:
    return [name for name, _ in model.named_parameters(remove_duplicate=False) if is_within(name, paths)]


def untie_trained_tables(model: Any, paths: Collection[str] | None) -> bool:
    """Unties the head if it or its embedding is among the modules, and returns whether it did."""
    tables = token_table_names(model) if paths else []
    owners = {next((path for path in paths or () if is_within(name, [path])), None) for name in tables}
    if len(owners) < 2 or has_own_head(model):
        return False
    untie_head(model)
    return True


def whole_slots(base: nn.Module) -> dict[str, Slot]:
    """Returns the weights of an adapted model that are trained in full, those of a sequence head included."""
    return {
        name: slot
        for name, slot in named_slots(base).items()
        if getattr(*slot).requires_grad and ".lora_" not in name and ".trainable_tokens_" not in name
    }


def _invalid(message: str) -> JobError:
    return JobError(Reason.INVALID_SPEC, message, MODULES_FIELD)
