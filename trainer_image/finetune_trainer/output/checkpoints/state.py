"""What a checkpoint holds, as flat named tensors: trainable weights and AdamW's state."""

import logging
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from finetune_trainer.model.towers import absent_paths
from finetune_trainer.output.migrations.checkpoint_format_1 import as_stored, without_tower_tensors
from finetune_trainer.output.tensors import local_shard, trainable_parameters

log = logging.getLogger(__name__)

_CUDA_HOST_REGISTER_PORTABLE = 1


class TrainingState:
    """The trainable weights and their optimizer state.

    Each is a DTensor, or a plain tensor that all ranks replicate.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._parameters = trainable_parameters(model)
        self._tower_paths = absent_paths(model)
        self._optimizer = optimizer
        self._host_buffers: dict[str, Tensor] = {}
        self._pinning_works = True
        self.device = next(iter(self._parameters.values())).device

    def tensors(self) -> dict[str, Tensor]:
        """Returns the live tensors, which the next step changes."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            tensors[f"weight/{name}"] = parameter.detach()
            for kind, value in self._optimizer.state.get(parameter, {}).items():
                tensors[f"{kind}/{name}"] = value
        return tensors

    @torch.no_grad()
    def allocate_host_buffers(self, tensors: dict[str, Tensor]) -> None:
        """Give each of `tensors` a buffer if it has none. This takes longer than a copy, so the buffers are kept."""
        for name, tensor in tensors.items():
            if name not in self._host_buffers:
                self._host_buffers[name] = self._new_host_buffer(tensor)

    @torch.no_grad()
    def snapshot(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copy `tensors` into their host buffers. From a GPU, all the copies are queued and then awaited once."""
        for name, tensor in tensors.items():
            local_shard(self._host_buffers[name]).copy_(local_shard(tensor), non_blocking=True)
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return {name: self._host_buffers[name] for name in tensors}

    def tensors_to_load(self, stored_names: set[str]) -> dict[str, Tensor]:
        """Creates the optimizer state that the checkpoint has, and returns the live tensors under their stored names.

        AdamW has no state before its first step, nor for a weight that never got a gradient.
        """

        for name, parameter in self._parameters.items():
            if as_stored(f"step/{name}", stored_names) in stored_names:
                self._optimizer.state[parameter] = {
                    "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        return {as_stored(name, stored_names): tensor for name, tensor in self.tensors().items()}

    def unmatched_names(self, stored_names: set[str], loaded_names: Iterable[str]) -> set[str]:
        """Returns the names of the tensors that only the checkpoint has, or only this state."""
        return without_tower_tensors(stored_names, self._tower_paths) ^ set(loaded_names)

    def _new_host_buffer(self, tensor: Tensor) -> Tensor:
        # Writing zeros faults the pages in now, so that the first copy does not have to.
        buffer = torch.zeros_like(tensor, device="cpu")
        if not tensor.is_cuda:
            return buffer
        if tensor.ndim == 0:
            return buffer.pin_memory()
        if self._pinning_works and local_shard(buffer).nbytes > 0:
            self._pin_in_place(local_shard(buffer))
        return buffer

    def _pin_in_place(self, buffer: Tensor) -> None:
        """Pins the buffer in place.

        `pin_memory()` rounds sizes up to a power of two, which can nearly double the memory.
        """
        cudart = torch.cuda.cudart()
        status = int(cudart.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _CUDA_HOST_REGISTER_PORTABLE))
        if status != 0:
            log.warning("host memory cannot be pinned (error %d), so checkpoints pause training for longer", status)
            self._pinning_works = False
            return
        # The finalizer holds the buffer, which must not be freed while it is pinned. At exit, CUDA may be gone already.
        finalizer = weakref.finalize(self, lambda: cudart.cudaHostUnregister(buffer.data_ptr()))
        finalizer.atexit = False
