"""NemotronH's remote code implements flash attention but does not declare it, so loading with it fails.

See https://github.com/verl-project/verl/pull/5419.
"""

from typing import Any

NAME = "nemotron-h-flash-attention"


def apply(model_class: Any) -> bool:
    """Patches a remote-code model class before loading, and returns whether it is a NemotronH.

    The base class is taken from the MRO, because a search of sys.modules could find another copy of it.
    """
    base = next((cls for cls in model_class.__mro__ if cls.__name__ == "NemotronHPreTrainedModel"), None)
    if base is None:
        return False
    base._supports_flash_attn_2 = True
    base._supports_flash_attn = True  # transformers 5 reads this flag.
    return True
