"""Reads this rank's shard of the weights through transformers' own loader, which converts their names and shapes.

transformers' own FSDP loading is not used, because it fixes FSDP's units before LoRA has been added.
"""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.kernels.quantized_data import QuantizedData
from finetune_trainer.kernels.quantized_formats import FORMATS
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.heads.modules import LANGUAGE_HEAD, head_modules
from finetune_trainer.model.heads.starting_values import StartingHead, starting_head
from finetune_trainer.model.overrides import overridden, with_override
from finetune_trainer.model.parameters import Slot, local_shard, named_slots, replace_parameters, slots
from finetune_trainer.model.plain_checkpoint import dequantizing, kept_unquantized
from finetune_trainer.model.quantized_targets import (
    QuantizedTargets,
    in_quantized_layout,
    is_quantized_transposed,
    quantized_targets,
)
from finetune_trainer.model.roles import Adapted, Frozen, Role, Trained
from finetune_trainer.model.stored_names import stacks_experts
from finetune_trainer.model.ties import keep_own_head, token_table_names
from finetune_trainer.model.whole_modules import weight_names

_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


class LoadedModel(NamedTuple):
    model: Any
    """The model, with its parameters on the meta device, ready for LoRA and FSDP."""
    values: dict[Slot, torch.Tensor]
    """This rank's shard of each parameter."""
    kept_in_fp32: set[Slot]
    quantized: dict[Slot, QuantizedData]
    """This rank's shard of each quantized weight. These weights are not in `values`."""
    notes: list[str]


def load_weights(architecture: Architecture, directory: Path, settings: BuildSettings) -> LoadedModel:
    """Loads the model as transformers would in the job's precision, except that weights to be trained are fp32."""
    loader = _ShardedLoader(architecture, directory, settings)
    quantizes = settings.model.quantization is not None
    # Override the hook in which transformers would shard the model, as that would fix FSDP's units before LoRA is
    # added.
    model_class = with_override(architecture.class_to_build, "maybe_distribute_model", loader.prepare_meta_model)
    with (
        register_module_parameter_registration_hook(loader.on_parameter_loaded),  # type: ignore[arg-type]
        _without_allocator_warmup() if quantizes or settings.base_mesh is not None else nullcontext(),
        one_tensor_at_a_time() if quantizes else nullcontext(),
    ):
        model, report = dequantizing(model_class, directory, settings.weight_dtype).from_pretrained(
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
    for slot, parameter in loader.empty_experts.items():
        empty = nn.Parameter(torch.empty_like(parameter, device=settings.mesh.device))
        setattr(*slot, loader.quantize_if_targeted(slot, empty))
    loader.put_in_head()
    if missing := sorted(report["missing_keys"]):
        message = (
            f"Its files lack {len(missing)} of {type(model).__name__}'s weights, such as {', '.join(missing[:3])}, "
            "which would be randomly initialized. Use a complete checkpoint of a language model."
        )
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.model.uri")

    if settings.keeps_own_head:
        keep_own_head(model)
    if settings.mesh.device.type == "cpu":
        copy_out_of_files(model)
    values: dict[Slot, torch.Tensor] = {slot: getattr(*slot) for slot in slots(model) if slot not in loader.quantized}
    replace_parameters(model, lambda _, value: torch.empty(value.shape, dtype=value.dtype, device="meta"))
    return LoadedModel(model, values, loader.kept_in_fp32, loader.quantized, loader.head.notes + _notes(loader.targets))


def _notes(targets: QuantizedTargets) -> list[str]:
    if not targets.left_out:
        return []
    weights = f"{len(targets.left_out):,} weights with {sum(targets.left_out.values()):,} parameters"
    return [f"Not quantized, as 64 does not divide their width: {weights}, such as {min(targets.left_out)}."]


@torch.no_grad()
def copy_out_of_files(model: nn.Module) -> None:
    """Clones every tensor, because one that needed no cast is still memory-mapped and would change with its file."""
    for tensor in (*model.parameters(), *model.buffers()):
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        local.data = local.clone()


def _without_allocator_warmup() -> AbstractContextManager[None]:
    """Disables transformers' allocator warm-up, for which it has no setting.

    The warm-up would reserve GPU memory for the unsharded, unquantized weights.
    """
    return overridden(modeling_utils, "caching_allocator_warmup", lambda *_: None)


@contextmanager
def one_tensor_at_a_time() -> Iterator[None]:
    """Makes transformers load tensors serially.

    Its threads would otherwise read the whole model into memory ahead of the hook that shrinks each tensor.
    """
    before = os.environ.get(_SERIAL_LOADING)
    os.environ[_SERIAL_LOADING] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SERIAL_LOADING]
        else:
            os.environ[_SERIAL_LOADING] = before


class _ShardedLoader:
    """Steers `from_pretrained` so that each rank reads and keeps only its own shards.

    transformers loads each parameter in the type of the meta tensor that it replaces, and if that is a DTensor, reads
    only the local slice.
    """

    def __init__(self, architecture: Architecture, directory: Path, settings: BuildSettings) -> None:
        self._classifier = architecture.classifier
        self._directory = directory
        self._settings = settings
        self.head = StartingHead({}, [])
        self._read_whole: set[Slot] = set()
        self.kept_in_fp32: set[Slot] = set()
        self._masters: set[Slot] = set()
        self.empty_experts: dict[Slot, torch.Tensor] = {}
        self.targets = QuantizedTargets([], {})
        self._to_quantize: set[Slot] = set()
        self.quantized: dict[Slot, QuantizedData] = {}

    def prepare_meta_model(self, model: Any, *_: object) -> Any:
        # A plain load sets `requires_grad` on every parameter and a sharded load does not. Set it here so that all
        # layouts train the same weights.
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        self.kept_in_fp32 = kept_in_fp32(model, self._settings.dtype)
        masters = master_weights(model, self._settings.role)
        self._masters = set(masters.values())
        if quantization := self._settings.model.quantization:
            self.targets = quantized_targets(model, quantization, {*kept_unquantized(self._directory), *masters})
            self._to_quantize = set(self.targets.slots)
        if self._settings.base_mesh is not None:
            self._read_whole = _converted_across_rows(model)
            self._read_whole |= {slot for slot in self._to_quantize if is_quantized_transposed(slot[0])}
        if self._classifier:
            adapter, seed = self._settings.earlier_adapter, self._settings.seed
            self.head = starting_head(model, self._classifier, self._directory, adapter, seed)
            # The loader would otherwise list the stored heads as unexpected.
            names = (path.rpartition(".")[2] for path in head_modules(model))
            ignored = {f"^{LANGUAGE_HEAD.pattern}", *(rf"(^|\.){re.escape(name)}\." for name in names)}
            model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ignored}
        replace_parameters(model, self._empty_shard)
        for slot, whole in self.head.values.items():
            # As plain attributes, these are neither loaded nor counted as missing, and an initializer still finds them.
            delattr(*slot)
            setattr(*slot, whole.to("meta"))
        self.empty_experts = _take_out_empty_experts(model)
        _skip_initialisers(model)
        return model

    def put_in_head(self) -> None:
        """Gives the model this rank's shard of a sequence head. LoRA trains it too, so it is held as adapters are."""
        settings = self._settings
        is_frozen = isinstance(settings.role, Frozen)
        for slot, whole in self.head.values.items():
            dtype = settings.dtype if is_frozen and slot not in self.kept_in_fp32 else torch.float32
            mesh = settings.base_mesh if is_frozen else settings.trained_mesh
            self._read_whole.discard(slot)
            setattr(*slot, nn.Parameter(local_shard(whole.to(settings.mesh.device, dtype), mesh)))

    def on_parameter_loaded(self, module: nn.Module, name: str, value: nn.Parameter) -> nn.Parameter | None:
        slot = module, name
        if value.is_meta:
            return None
        report_alive()
        if slot in self._to_quantize:
            kept = self.quantize_if_targeted(slot, value)
        elif slot in self._read_whole and not isinstance(value, DTensor):
            kept = nn.Parameter(local_shard(value.detach(), self._settings.base_mesh).clone(), value.requires_grad)
        else:
            return None
        # Copy the flag with which transformers marks a parameter as already initialized.
        vars(kept).update(vars(value))
        return kept

    def quantize_if_targeted(self, slot: Slot, value: nn.Parameter) -> nn.Parameter:
        """Moves a weight that is to be quantized into `quantized`, and returns a meta tensor to take its place."""
        quantization = self._settings.model.quantization
        if quantization is None or slot not in self._to_quantize:
            return value
        weight = value.detach()
        if not isinstance(weight, DTensor):
            weight = local_shard(in_quantized_layout(slot[0], weight), self._settings.base_mesh)
        self.quantized[slot] = _quantized_shard(FORMATS[quantization], weight)
        return nn.Parameter(torch.empty(value.shape, dtype=value.dtype, device="meta"), value.requires_grad)

    def _empty_shard(self, slot: Slot, empty: nn.Parameter) -> torch.Tensor:
        is_trained = slot in self._masters and empty.is_floating_point()
        whole = empty.detach().float() if is_trained or slot in self.kept_in_fp32 else empty.detach()
        return whole if slot in self._read_whole else local_shard(whole, self._settings.base_mesh)


def _quantized_shard(data_class: type[QuantizedData], weight: torch.Tensor) -> QuantizedData:
    if not isinstance(weight, DTensor):
        return data_class.quantize(weight)
    whole = data_class.empty(weight.shape, torch.device("meta"))
    return data_class(
        *(
            DTensor.from_local(own, weight.device_mesh, weight.placements, shape=form.shape, stride=form.stride())
            for own, form in zip(data_class.quantize(weight.to_local()), whole, strict=True)
        )
    )


def master_weights(model: Any, role: Role) -> dict[str, Slot]:
    """Returns the weights to load in fp32 because they may be trained.

    The embedding and the head are loaded alike, since transformers compares their values before it ties them.
    """
    named = named_slots(model)
    if isinstance(role, Trained):
        names = named.keys() - set(role.frozen)
    else:
        names = set(weight_names(model, role.lora.train_modules) if isinstance(role, Adapted) else ())
    if 0 < len(names) < len(named) and names.intersection(tables := token_table_names(model)):
        names.update(tables)
    return {name: slot for name, slot in named.items() if name in names}


def kept_in_fp32(empty_model: Any, dtype: torch.dtype) -> set[Slot]:
    """Returns the parameters that transformers would keep in fp32 when it loads the model in `dtype`."""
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
    """Returns the parameters that have to be converted whole and sharded afterwards.

    transformers shards each tensor of the file before it converts them. That is right for stacking experts, but it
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
    """Detaches and returns the expert stacks whose shard on this rank is empty.

    That happens with more ranks than experts, and transformers fails when it stacks an empty list of tensors.
    """
    taken: dict[Slot, torch.Tensor] = {}
    for module, name in slots(model):
        parameter = getattr(module, name)
        if "Experts" in type(module).__name__ and isinstance(parameter, DTensor) and not parameter.to_local().numel():
            taken[module, name] = parameter
            setattr(module, name, None)
    return taken


def _skip_initialisers(model: nn.Module) -> None:
    """Marks modules without buffers as initialized.

    The files hold every parameter, so only buffers need initializing, and some initializers fail on a DTensor.
    """
    for module in model.modules():
        if next(module.buffers(), None) is None:
            vars(module)["_is_hf_initialized"] = True
