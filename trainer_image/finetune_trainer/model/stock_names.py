"""The names by which users know a model's parts, which are those of the stock class with its towers."""

from collections.abc import Collection
from typing import Any

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.towers import tower_paths


def is_within(name: str, paths: Collection[str] | None) -> bool:
    """Returns whether `name` is one of the modules, or a module or parameter inside one."""
    return f"{name}.".startswith(tuple(f"{path}." for path in paths or ()))


class StockNames:
    """`modules` and `parameters` map each stock name to the name in the model that the trainer builds."""

    def __init__(self, architecture: Architecture, *, has_images: bool) -> None:
        model: Any = architecture.empty_with_towers()
        self.prefix = "thinker." if architecture.outer_class else ""
        self.modules = {self.prefix + path: path for path, _ in model.named_modules() if path}
        self.parameters = {self.prefix + name: name for name, _ in model.named_parameters(remove_duplicate=False)}
        self.towers = tower_paths(model) if architecture.multimodal else ()
        self._has_images = has_images

    def to_train(self, paths: Collection[str], field: str) -> list[str]:
        """Returns the paths outside the towers, and refuses if leaving the others out would change the result.

        Text never passes through a tower, so without images PEFT would leave the tower as it is too.
        """
        in_towers = [path for path in paths if is_within(path, self.towers)]
        if in_towers and (self._has_images or len(in_towers) == len(paths)):
            problem = f"it matches {self.prefix}{in_towers[0]}, and towers for images or sound are never trained"
            raise JobError(Reason.INVALID_SPEC, f"{problem}; match only modules of the language model", field)
        return [path for path in paths if not is_within(path, self.towers)]
