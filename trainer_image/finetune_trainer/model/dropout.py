"""The settings of a model's config that make its forward pass random."""

import re
from typing import Any

RANDOMNESS = re.compile(r"dropout|pdrop|layerdrop|jitter|noise|drop_path")


def switch_off_dropout(config: Any) -> None:
    """Sets dropout and other noise to zero in a config and its sub-configs, in place. LoRA's dropout stays."""
    for name, value in list(vars(config).items()):
        if RANDOMNESS.search(name) and isinstance(value, float):
            setattr(config, name, 0.0)
        elif name in config.sub_configs and value is not None:
            switch_off_dropout(value)
