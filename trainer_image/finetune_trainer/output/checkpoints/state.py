"""What a checkpoint holds, as flat named tensors: trainable weights and AdamW's state."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from finetune_trainer.output.tensors import local_part, trainable_parameters


class TrainingState:
    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._parameters = trainable_parameters(model)
        self._optimizer = optimizer
        self._host_copies: dict[str, Tensor] = {}

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors, which the next step changes."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            tensors[f"weight/{name}"] = parameter.detach()
            for kind, value in self._optimizer.state.get(parameter, {}).items():
                tensors[f"{kind}/{name}"] = value
        return tensors

    @torch.no_grad()
    def snapshot(self) -> dict[str, Tensor]:
        """Copies in host memory. Their buffers are used again, because touching new pages costs more than copying."""
        for name, tensor in self.tensors().items():
            if name in self._host_copies:
                local_part(self._host_copies[name]).copy_(local_part(tensor))
            else:
                self._host_copies[name] = tensor.to("cpu", copy=True)
        return dict(self._host_copies)

    def make_room(self, stored: set[str]) -> dict[str, Tensor]:
        """The tensors to load into. AdamW has no state before its first step, nor for a weight that got no gradient."""
        for name, parameter in self._parameters.items():
            if f"step/{name}" in stored:
                self._optimizer.state[parameter] = {
                    "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        return self.tensors()
