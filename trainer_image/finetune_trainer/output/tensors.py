"""Reading the tensors of a model that may be sharded."""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and persistent buffers. The names of tied weights map to the same object."""
    return model.state_dict(keep_vars=True)
