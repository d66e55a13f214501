"""The role that a model is loaded in. It decides the type of the weights, what is trained and what FSDP holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.training import LoraSpec


@dataclass(frozen=True)
class Trained:
    """The weights are trained, so each is held as an fp32 master and cast to the job's precision to compute."""

    frozen: Sequence[str] = ()
    """The names of the exceptions, which are held in the job's precision."""


@dataclass(frozen=True)
class Adapted:
    """The weights are frozen in the job's precision, and LoRA adapters and `lora.train_modules` are trained in fp32."""

    lora: LoraSpec
    seed: int
    """The adapters' initial values are drawn from this seed."""


@dataclass(frozen=True)
class Frozen:
    """Nothing is trained. The weights are held in the job's precision, and the model runs without dropout."""


Role = Trained | Adapted | Frozen


def tuned_role(spec: FineTuneJobSpec, frozen: Sequence[str] = ()) -> Trained | Adapted:
    """Returns the role of the model that the job tunes."""
    return Trained(frozen) if spec.lora is None else Adapted(spec.lora, spec.training.seed)
