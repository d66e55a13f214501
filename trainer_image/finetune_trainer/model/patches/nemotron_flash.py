"""NemotronH's remote code implements flash attention but does not declare it, so loading with it fails.

See https://github.com/verl-project/verl/pull/5419.
"""

from typing import Any

NAME = "nemotron-h-flash-attention"


def apply(model_class: Any) -> bool:
    """Takes remote code, before loading. The MRO names the very class in use, which a search of sys.modules may not."""
    base = next((cls for cls in model_class.__mro__ if cls.__name__ == "NemotronHPreTrainedModel"), None)
    if base is None:
        return False
    base._supports_flash_attn_2 = True
    base._supports_flash_attn = True  # The flag that transformers 5 reads.
    return True
