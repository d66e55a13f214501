"""Reading this rank's share of the weights through transformers' own loader, which converts their names and shapes."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.distributed import DistributedConfig

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.kernels.nf4 import Packed, pack
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.nf4_targets import Nf4Targets, as_packed, is_packed_transposed, nf4_targets
from finetune_trainer.model.parameters import Slot, named_slots, own_share, replace_parameters, slots
from finetune_trainer.model.plain_checkpoint import dequantizing, kept_unquantized
from finetune_trainer.model.roles import Trained
from finetune_trainer.model.stored_names import stacks_experts
from finetune_trainer.model.ties import keep_own_head

_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


class LoadedModel(NamedTuple):
    model: Any
    """With empty parameters, ready for LoRA and FSDP."""
    values: dict[Slot, torch.Tensor]
    """This rank's share of each parameter."""
    kept_in_fp32: set[Slot]
    packed: dict[Slot, Packed]
    """This rank's share of each weight that is held in NF4. `values` lacks those."""
    notes: list[str]


def load_weights(architecture: Architecture, directory: Path, settings: BuildSettings) -> LoadedModel:
    """Loads the model as transformers would in the job's precision, except that weights to be trained are fp32."""
    shares = _Shares(settings, kept_unquantized(directory))
    quantizes = settings.model.quantization is not None
    with (
        register_module_parameter_registration_hook(shares.on_arrival),  # type: ignore[arg-type]
        _without_allocator_warmup() if quantizes or settings.base_mesh is not None else nullcontext(),
        one_tensor_at_a_time() if quantizes else nullcontext(),
    ):
        model_class = dequantizing(_with_hook(architecture, shares.mark), directory, settings.weight_dtype)
        model, report = model_class.from_pretrained(
            directory,
            config=architecture.config,
            attn_implementation=architecture.attn_implementation(settings.attention),
            dtype=settings.dtype,
            device_map=settings.mesh.device,
            distributed_config=DistributedConfig(),
            local_files_only=True,
            use_kernels=False,  # Hub kernels would be downloaded, and were not part of the start-up check.
            output_loading_info=True,
        )
    del model.config.distributed_config
    for slot, parameter in shares.empty_experts.items():
        empty = nn.Parameter(torch.empty_like(parameter, device=settings.mesh.device))
        setattr(*slot, shares.packed_if_asked(slot, empty))
    if missing := sorted(report["missing_keys"]):
        message = (
            f"Its files lack {len(missing)} of {type(model).__name__}'s weights, such as {', '.join(missing[:3])}, "
            "which would start at random. Name a complete checkpoint of a language model."
        )
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.model.uri")

    if settings.keeps_own_head:
        keep_own_head(model)
    if settings.mesh.device.type == "cpu":
        copy_out_of_files(model)
    values: dict[Slot, torch.Tensor] = {slot: getattr(*slot) for slot in slots(model) if slot not in shares.packed}
    replace_parameters(model, lambda _, value: torch.empty(value.shape, dtype=value.dtype, device="meta"))
    return LoadedModel(model, values, shares.kept_in_fp32, shares.packed, _notes(shares.nf4))


def _notes(nf4: Nf4Targets) -> list[str]:
    if not nf4.left_out:
        return []
    weights = f"{len(nf4.left_out):,} weights with {sum(nf4.left_out.values()):,} parameters"
    return [f"Not quantized, as 64 does not divide their width: {weights}, such as {min(nf4.left_out)}."]


@torch.no_grad()
def copy_out_of_files(model: nn.Module) -> None:
    """A tensor that needed no cast is still a memory map of its file, and would change with it."""
    for tensor in (*model.parameters(), *model.buffers()):
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        local.data = local.clone()


@contextmanager
def _without_allocator_warmup() -> Iterator[None]:
    """transformers reserves GPU memory for weights that are read whole at their unsharded size, and has no switch."""
    warmup = modeling_utils.caching_allocator_warmup
    modeling_utils.caching_allocator_warmup = lambda *_: None
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = warmup


@contextmanager
def one_tensor_at_a_time() -> Iterator[None]:
    """transformers' threads would read the whole model ahead of a hook that shrinks each tensor."""
    os.environ[_SERIAL_LOADING] = "1"
    try:
        yield
    finally:
        del os.environ[_SERIAL_LOADING]


def _with_hook(architecture: Architecture, hook: Callable[[Any], None]) -> Any:
    """A subclass whose `from_pretrained` calls `hook` on the empty model, and returns one of the original class.

    At that point transformers would shard the model itself, which would fix FSDP's units before LoRA exists.
    """
    model_class = architecture.model_class

    def maybe_distribute_model(model: Any, *_: object) -> Any:
        model.__class__ = model_class
        hook(model)
        return model

    members = {"__module__": model_class.__module__, "maybe_distribute_model": staticmethod(maybe_distribute_model)}
    return type(model_class.__name__, (architecture.class_to_build,), members)


class _Shares:
    """The loader gives each parameter the type of its empty one, and reads only the local slice of a DTensor."""

    def __init__(self, settings: BuildSettings, unquantized: list[str]) -> None:
        self._settings = settings
        self._unquantized = unquantized
        self._read_whole: set[Slot] = set()
        self.kept_in_fp32: set[Slot] = set()
        self.empty_experts: dict[Slot, torch.Tensor] = {}
        self.nf4 = Nf4Targets([], {})
        self._to_pack: set[Slot] = set()
        self.packed: dict[Slot, Packed] = {}

    def mark(self, model: Any) -> None:
        # A plain load makes every parameter trainable and a sharded one does not, so the layouts would differ.
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        self.kept_in_fp32 = kept_in_fp32(model, self._settings.dtype)
        if self._settings.model.quantization:
            self.nf4 = nf4_targets(model, self._unquantized)
            self._to_pack = set(self.nf4.slots)
        if self._settings.base_mesh is not None:
            self._read_whole = _converted_across_rows(model)
            self._read_whole |= {slot for slot in self._to_pack if is_packed_transposed(slot[0])}
        replace_parameters(model, self._empty_share)
        self.empty_experts = _take_out_empty_experts(model)
        _skip_initialisers(model)

    def on_arrival(self, module: nn.Module, name: str, value: nn.Parameter) -> nn.Parameter | None:
        slot = module, name
        if value.is_meta:
            return None
        if slot in self._to_pack:
            kept = self.packed_if_asked(slot, value)
        elif slot in self._read_whole and not isinstance(value, DTensor):
            kept = nn.Parameter(own_share(value.detach(), self._settings.base_mesh).clone(), value.requires_grad)
        else:
            return None
        vars(kept).update(vars(value))  # This carries over transformers' mark that it needs no initial value.
        return kept

    def packed_if_asked(self, slot: Slot, value: nn.Parameter) -> nn.Parameter:
        """A weight that is packed leaves an empty one in the model."""
        if slot not in self._to_pack:
            return value
        weight = value.detach()
        if not isinstance(weight, DTensor):
            weight = own_share(as_packed(slot[0], weight), self._settings.base_mesh)
        self.packed[slot] = _packed_share(weight)
        return nn.Parameter(torch.empty(value.shape, dtype=value.dtype, device="meta"), value.requires_grad)

    def _empty_share(self, slot: Slot, empty: nn.Parameter) -> torch.Tensor:
        is_trained = isinstance(self._settings.role, Trained) and empty.is_floating_point()
        whole = empty.detach().float() if is_trained or slot in self.kept_in_fp32 else empty.detach()
        return whole if slot in self._read_whole else own_share(whole, self._settings.base_mesh)


def _packed_share(weight: torch.Tensor) -> Packed:
    if not isinstance(weight, DTensor):
        return pack(weight)
    whole = Packed.empty(weight.shape, torch.device("meta"))
    return Packed(
        *(
            DTensor.from_local(own, weight.device_mesh, weight.placements, shape=form.shape, stride=form.stride())
            for own, form in zip(pack(weight.to_local()), whole, strict=True)
        )
    )


def kept_in_fp32(empty_model: Any, dtype: torch.dtype) -> set[Slot]:
    """The parameters that transformers would load in fp32 into a model that was built in the half-precision `dtype`."""
    if dtype == torch.float32:
        return set()
    patterns = list(empty_model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        patterns += empty_model._keep_in_fp32_modules or ()
    kept = {
        getattr(*slot)
        for name, slot in named_slots(empty_model).items()
        if getattr(*slot).dtype == torch.float32 or any(re.search(part.replace("*", ".*"), name) for part in patterns)
    }
    return {slot for slot in slots(empty_model) if getattr(*slot) in kept}


def _converted_across_rows(model: nn.Module) -> set[Slot]:
    """The parameters that have to be converted whole and cut afterwards.

    transformers cuts each tensor of the file before it converts them. That is right for stacking experts, but it
    silently mixes up rows where the conversion joins, splits or permutes them, as with fused projections.
    """
    converters = (rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter))
    targets = [
        target.strip("^$.").replace("\\", "")
        for converter in converters
        if not stacks_experts(converter)
        for target in converter.target_patterns
    ]
    return {slot for name, slot in named_slots(model).items() if any(fnmatch(name, f"*{part}*") for part in targets)}


def _take_out_empty_experts(model: nn.Module) -> dict[Slot, torch.Tensor]:
    """With more ranks than experts some ranks hold none, and transformers fails when it stacks their zero tensors."""
    taken: dict[Slot, torch.Tensor] = {}
    for module, name in slots(model):
        parameter = getattr(module, name)
        if "Experts" in type(module).__name__ and isinstance(parameter, DTensor) and not parameter.to_local().numel():
            taken[module, name] = parameter
            setattr(module, name, None)
    return taken


def _skip_initialisers(model: nn.Module) -> None:
    """Every parameter comes from the files, so only buffers need them, and some cannot compute with a DTensor."""
    for module in model.modules():
        if next(module.buffers(), None) is None:
            vars(module)["_is_hf_initialized"] = True
