"""The format for each value of model.quantization."""

from finetune_api.spec.sources import Quantization
from finetune_trainer.kernels.int8 import Int8Data
from finetune_trainer.kernels.nf4 import Nf4Data
from finetune_trainer.kernels.quantized_data import QuantizedData

FORMATS: dict[Quantization, type[QuantizedData]] = {"nf4": Nf4Data, "int8": Int8Data}
