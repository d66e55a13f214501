"""Keeps Gemma 4's config in step with a processor whose budget of image tokens the job has changed.

vLLM counts an image's placeholders from the config but makes its pixels with the processor, so the two must agree.
"""

import json

from finetune_trainer.data.images.processor_files import image_settings
from finetune_trainer.data.sources.model_files import CONFIG
from finetune_trainer.output.export.settings import with_value
from finetune_trainer.output.export.tokenizer_files import Files

_BUDGET = "max_soft_tokens"


def with_image_token_budget(tuned: Files, of_base: Files) -> Files:
    config = tuned[CONFIG]
    stated = json.loads(config)
    if stated.get("model_type") != "gemma4":
        return tuned
    budget = image_settings(tuned).get(_BUDGET)
    if budget in (None, image_settings(of_base).get(_BUDGET)):
        return tuned
    if "vision_soft_tokens_per_image" in stated:
        config = with_value(config, ("vision_soft_tokens_per_image",), budget)
    if "default_output_length" in (stated.get("vision_config") or ()):
        config = with_value(config, ("vision_config", "default_output_length"), budget)
    return tuned | {CONFIG: config}
