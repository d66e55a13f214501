"""Makes the export recipe for a checkpoint that has no export.json, as the earliest ones of format 1 do not."""

import logging
import tempfile
from collections.abc import Callable

from torch import nn

from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.output.checkpoints.recipe import ExportRecipe
from finetune_trainer.output.export.companions import Companions
from finetune_trainer.output.export.description import recipe_of
from finetune_trainer.output.record import RunRecord

logger = logging.getLogger(__name__)


def recipe_from_data(
    record: RunRecord, base: ModelFolder, model: nn.Module, prepare: Callable[[FineTuneJobSpec], Prepared]
) -> ExportRecipe:
    """Builds the recipe by preparing the run's data again, to find the template and the tokens that it trained."""
    logger.info("Reading the run's data, to find the template and the tokens that it trained")
    model_spec = record.spec["model"] | {"uri": base.path.path, "trustRemoteCode": base.trust_code, "cacheUri": None}
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        spec = FineTuneJobSpec.model_validate(record.spec | {"model": model_spec, "output": {"uri": scratch}})
        prepared, precision = prepare(spec), record.plan["precision"]
        companions = Companions.read(base, model, spec.model, prepared, in_fp32=precision == "fp32")
    return recipe_of(spec, prepared, companions, precision)
