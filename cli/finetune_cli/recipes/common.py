"""The rows and the arithmetic that both tools share, because both are built on transformers' Trainer."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from finetune_api.manifest_errors import invalid
from finetune_api.spec.sources import MAX_SOURCES
from finetune_api.spec.training import TrainingSpec
from finetune_cli.recipes.addresses import address, find, is_data_file, local_address
from finetune_cli.recipes.reading import read_mapping
from finetune_cli.recipes.rules import Carry, Derive, Options, Refuse, Skip, Table, apply_table
from finetune_cli.recipes.sorting import Kind, Section

PLANNED = "the operator plans it"
SAVES_MEMORY = "only saves memory or time"
LOGGING = "only affects logs and reports"
LOADING = "only affects how files are loaded or cached"
OTHER_LOSS = "there is no such loss"
OTHER_ADAPTER = "adapters are plain LoRA"
OTHER_OPTIMIZER = "the optimizer is AdamW, with one learning rate"
FROZEN_TOWER = "the vision tower and its projector stay frozen"
RAMP = "the ramp starts above zero here"
AS_SPECIAL = "they become special tokens, which decoding may skip"
NO_LORA = "has no effect without LoRA"
DOUBLE_QUANTIZATION = "only saves memory; nf4's scales are not rounded again here"
ONLY_WEIGHTS = "the weights are rounded as in bitsandbytes, but the activations are not"
INTERVAL_FIELDS = (
    "`checkpoint.everySteps`, `monitoring.evalEverySteps`, `training.earlyStoppingPatience` and `output.select`"
)
ADAMW = r"adamw_(torch(_fused|_[48]bit)?|hf|bnb_8bit|8bit|apex_fused)|paged_adamw_(8|32)bit"
SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot"),
    "tool": ("tool", "observation", "ipython"),
}
"""The names of roles that the trainer recognizes in a row."""

_UNREADABLE_WEIGHTS = re.compile(r"hf://.*[-_](gptq|awq|aqlm|gguf)\b.*", re.IGNORECASE)
_SEES_IMAGES = re.compile(
    r"smolvlm|idefics3|gemma-3-|gemma-4-(?!12b)|qwen(2|2\.5|3)-vl|qwen3\.[56]|ministral-3|mistral-(small|medium)-[34]",
    re.IGNORECASE,
)
# These match the types and the usual names of the mixtures whose fused experts PEFT finds under their older names.
_MIXTURE_WITH_MLPS = re.compile(
    r"qwen(1\.5|2).moe|qwen2-57b|qwen3.(coder.)?next|deepseek.(v[23]|r1(?!.*qwen|.*llama))|glm4v?_moe|glm_moe|afmoe"
    r"|glm-(4\.[5-7](?!v-flash)|5)|trinity|kimi-k2|dots\W?(llm)?1|longcat|solar.open|(ernie|hunyuan|exaone).*(moe|-a\d+b)"
)
_MIXTURE_WITHOUT_MLPS = re.compile(r"qwen3_moe|qwen3-.*-a\d+b|olmoe|mixtral|minimax")
_OTHER_MIXTURE = re.compile(r"moe|-a\d+b|jamba|gpt.oss|llama.?4|dbrx")
_EXPERT_LAYERS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "all-linear"}
_STOCK_DEEPSPEED = re.compile(r"(zero[123]|ds_z[023])\w*\.json")


def carry_model(section: Section, key: str) -> None:
    if name := section.get(key, str):
        section.carry(key, "model.uri", uri := address(section.conversion, name))
        if _UNREADABLE_WEIGHTS.fullmatch(uri):
            section.refuse(key, "GPTQ, AWQ, AQLM and GGUF weights cannot be read; name the original model")


def carry_output(section: Section, default: str) -> None:
    path = section.get("output_dir", str, default)
    section.carry("output_dir", "output.uri", path if "://" in path else local_address(section.conversion, path))


def refuse_other_image_family(section: Section, key: str) -> None:
    """A local model is left to `finetune check`, which reads its config."""
    model = section.conversion.value("model.uri") or ""
    if model.startswith("hf://") and not _SEES_IMAGES.search(model):
        section.refuse(key, "the model's name is of no family that can be trained on images")


def local_settings(section: Section, name: str) -> dict[Any, Any]:
    """Returns the content of one of the model's JSON files, or nothing if the model is not on this machine."""
    conversion = section.conversion
    file = find(conversion, str(Path(conversion.folder, conversion.value("model.uri") or "", name)))
    return read_mapping(file) if file else {}


def check_experts(section: Section, key: str, names: list[str] | None) -> None:
    """Refuses a recipe whose fused experts would be quantized or adapted otherwise here than in the other tool.

    PEFT extends some LoRA targets to them. For `names`, None stands for the names of all linear layers.
    Those include the experts' if the mixture also has plain MLPs, as shared experts or in its first blocks.
    """
    conversion = section.conversion
    model = str(local_settings(section, "config.json").get("model_type") or conversion.value("model.uri")).lower()[:200]
    has_mlps = _MIXTURE_WITH_MLPS.search(model)
    is_known_to_peft = has_mlps or _MIXTURE_WITHOUT_MLPS.search(model)
    is_mixture = is_known_to_peft or _OTHER_MIXTURE.search(model)
    if is_mixture and conversion.value("model.quantization") and not section.get("quantize_moe_experts", bool):
        quantizing_key = conversion.settings.pop("model.quantization").keys[0]
        section.refuse(quantizing_key, "it leaves a mixture's fused experts out, but model.quantization includes them")
    extends = is_known_to_peft and (has_mlps if names is None else _EXPERT_LAYERS.intersection(names))
    if extends and not conversion.value("lora.experts"):
        section.refuse(key, "on this mixture PEFT also adapts the fused experts, with other ranks; see lora.experts")


def carry_lora_dropout(section: Section, *, is_switched_off: bool) -> None:
    if is_switched_off:
        section.skip("lora_dropout", "the tool switches all dropout off for this objective")
    else:
        Carry("lora_dropout", "lora.dropout", float).apply(section)


def source_prefix(section: Section, key: str, index: int, count: int) -> str:
    if count > MAX_SOURCES:
        raise invalid(f"{section.conversion.recipe}: {key} has more than {MAX_SOURCES} datasets; merge some")
    return f"dataset.mix[{index}]." if count > 1 else "dataset."


def carry_evaluation_set(section: Section, key: str, convert: Callable[[], object]) -> None:
    """Fills evalUri, which is read with the training set's columns and subset.

    `convert` converts the held-out dataset as if it were the training set, so that the two can be compared.
    """
    conversion = section.conversion
    own = conversion.settings
    conversion.settings = {path: own[path] for path in own if not path.startswith("dataset.")}
    convert()
    found = {path: setting.value for path, setting in conversion.settings.items() if path.startswith("dataset.")}
    conversion.settings = own
    uri, split = found.pop("dataset.uri", ""), found.pop("dataset.split", "train")
    shared = {path: own[path].value for path in own if path.startswith(("dataset.columns", "dataset.subset"))}
    is_known_split = split == ("train" if is_data_file(uri) else "validation")
    if uri and found == shared and is_known_split and not conversion.value("dataset.evalFraction"):
        section.carry(key, "dataset.evalUri", uri)
        verdict = Kind.CARRIED, "dataset.evalUri"
    else:
        verdict = Kind.NOT_EXPRESSIBLE, "evalUri is one file, or one validation split, with the training set's columns"
        section.refuse(key, verdict[1])
    for child in section.children.get(key, ()):
        for part in child.walk():
            part.verdicts |= {name: verdict for name, (kind, _) in part.verdicts.items() if kind == Kind.CARRIED}


def carry_held_out_fraction(section: Section, key: str) -> None:
    fraction = section.get(key, float, 0.0)
    if fraction >= 1:
        section.refuse(key, "a number of rows cannot be held out; give a fraction")
    elif fraction:
        section.carry(key, "dataset.evalFraction", fraction)
    section.skip(key, "no rows are held out by default")


def carry_duration(section: Section, epochs_key: str, default: int) -> None:
    if (steps := section.get("max_steps", int, 0)) > 0:
        section.carry("max_steps", "training.maxSteps", steps)
        section.skip(epochs_key, "max_steps overrides it")
    else:
        section.carry(epochs_key, "training.epochs", section.get(epochs_key, float, default))
        section.skip("max_steps", "sets no limit")


def carry_warmup(section: Section, schedule_key: str, steps: float | None) -> None:
    """`steps` is a number of steps or, below 1, a fraction of the run. With None, warmup_ratio decides."""
    if section.get(schedule_key, str) == "constant":
        section.skip("warmup_steps warmup_ratio", "transformers' schedule constant has no warm-up")
        section.carry(schedule_key, "training.warmupRatio", 0)
    elif steps is None:
        section.skip("warmup_steps", "warmup_ratio overrides it")
        ratio = section.get("warmup_ratio", float, 0.0)
        section.carry("warmup_ratio", "training.warmupRatio", ratio, RAMP if ratio else "")
    else:
        path = "training.warmupRatio" if steps < 1 else "training.warmupSteps"
        section.carry("warmup_steps", path, steps, RAMP if 0 < steps < 1 else "")
        if section.get("warmup_ratio", float):
            section.refuse("warmup_ratio", "warmup_steps is set too; remove one of them")
        section.skip("warmup_ratio", "warmup_steps overrides it")


def carry_batch(
    section: Section, keys: str, per_replica: int, pack: int | None, *, splitting: str, replicating: str
) -> None:
    """Works out the global batch. With `pack`, the tool's batch counts packs of that many tokens.

    The keys in `splitting` give the numbers of GPUs that share one batch, and those in `replicating` the numbers of
    such groups. Without --gpus, the recipe is taken to run on the fewest GPUs that they allow.
    """
    conversion = section.conversion
    gpus_per_replica = math.prod(positive(section, key, 1) for key in splitting.split())
    gpus = conversion.gpus or gpus_per_replica * math.prod(positive(section, key, 1) for key in replicating.split())
    keys = f"{keys} {splitting} {'' if conversion.gpus else replicating}"
    section.skip(replicating, "--gpus gives the number of GPUs")
    if gpus % gpus_per_replica:
        raise invalid(
            f"the recipe splits each batch over {gpus_per_replica} GPUs, so --gpus must be a multiple of that"
        )
    size = per_replica * gpus // gpus_per_replica
    note = f"{size} {'packs' if pack else 'examples'} on {gpus} GPU{'s' * (gpus > 1)}"
    note += "" if conversion.gpus else " (pass --gpus if the recipe ran on more)"
    section.carry(keys, *(("training.tokensPerStep", size * pack) if pack else ("training.batchSize", size)), note)


def positive(section: Section, key: str, default: int) -> int:
    if (value := section.get(key, int, default)) < 1:
        section.refuse(key, "must be at least 1")
    return value if value >= 1 else default


def carry_lora_scale(section: Section, keys: str, rank: int, alpha: float, rslora_key: str) -> None:
    """rsLoRA scales by alpha / sqrt(rank), which is plain LoRA's scale with a larger alpha."""
    if section.get(rslora_key, bool) and rank > 0:
        section.carry(f"{keys} {rslora_key}", "lora.alpha", alpha * math.sqrt(rank), "times the root of the rank")
    else:
        section.carry(keys, "lora.alpha", alpha)
        section.skip(rslora_key, "is off")


def carry_intervals(section: Section, patience_key: str, *, selects_best: bool) -> None:
    """When a run is evaluated affects its result only if the evaluations stop it or choose the step to export."""
    intervals = {key: section.get(key, float, 0.0) for key in ("save_steps", "eval_steps")}
    for key, path in (("save_steps", "checkpoint.everySteps"), ("eval_steps", "monitoring.evalEverySteps")):
        if intervals[key] >= 1:
            section.carry(key, path, intervals[key])
        section.skip(
            key, "only a number of steps is taken; by default there are four evaluations and timed checkpoints"
        )
    holds_out = section.conversion.value("dataset.evalFraction") or section.conversion.value("dataset.evalUri")
    patience = section.get(patience_key, int)
    keys = f"{'load_best_model_at_end ' * selects_best}{patience_key}"
    if not (selects_best or patience):
        section.skip(patience_key, "is off")
    elif not holds_out or intervals["eval_steps"] < 1:
        section.refuse(keys, "needs held-out rows, and a number of steps in eval_steps")
    elif selects_best and intervals["save_steps"] != intervals["eval_steps"]:
        section.refuse(keys, "the best step is chosen from all evaluations here; make save_steps equal to eval_steps")
    else:
        if patience:
            section.carry(patience_key, "training.earlyStoppingPatience", patience)
        if selects_best:
            section.carry(keys, "output.select", "best")
    section.skip("load_best_model_at_end", "is off")


def _deepspeed(section: Section) -> None:
    values: dict[Any, Any] | None = None
    if isinstance(section.values.get("deepspeed"), dict):
        values = section.values["deepspeed"]
    elif name := section.get("deepspeed", str):
        if path := find(section.conversion, name):
            values = read_mapping(path)
        elif not _STOCK_DEEPSPEED.fullmatch(Path(name).name):
            section.refuse("deepspeed", "the file was not found, and it may set the optimizer or the batch")
    if values:
        apply_table(_DEEPSPEED, section.child("deepspeed", values))
    section.skip("deepspeed", PLANNED)


def detected(keys: str, names: tuple[str, ...]) -> Skip:
    """Returns a row for keys that name a field or a role, which the trainer recognizes by its usual names."""
    return Skip(
        keys, "is detected in the rows", "|".join(names), f"must be {' or '.join(names)}; rename it in the rows"
    )


def _fp8(recipe: Section) -> None:
    objective = recipe.conversion.value("training.objective")
    if not recipe.get("fp8", bool):
        recipe.skip("fp8", "has no effect with this value")
    elif recipe.conversion.value("model.quantization"):
        recipe.refuse("fp8", "a quantized base cannot train in FP8")
    elif objective and TrainingSpec(objective=objective).scoring_passes:
        recipe.refuse("fp8", f"{objective} cannot train in FP8")
    else:
        recipe.carry("fp8", "runtime.precision", "fp8")


_ZERO_OPTIONS = (
    "stage|contiguous_gradients|overlap_comm|reduce_scatter|allgather_partitions|(allgather|reduce)_bucket_size"
    "|round_robin_gradients|sub_group_size|offload_(optimizer|param)|device|pin_memory|nvme_path|buffer_(count|size)"
    "|(stage3_)?(gather_16bit_weights_on_model_save|max_live_parameters|max_reuse_distance|prefetch_bucket_size"
    "|param_persistence_threshold)"
)
_SCALER_OPTIONS = "enabled|auto_cast|hysteresis|initial_scale_power|(min_)?loss_scale|loss_scale_window"
_FSDP_OPTIONS = (
    "(fsdp_)?(version|activation_checkpointing|offload_params|sync_module_states|cpu_ram_efficient_loading"
    "|cpu_offload_pin_memory|use_orig_params|(final_)?state_dict_type|auto_wrap_policy|transformer_layer_cls_to_wrap"
    "|min_num_params|reshard_after_forward|mixed_precision_policy|sharding_strategy|limit_all_gathers"
    "|(backward|forward)_prefetch)"
)
_DEEPSPEED: Table = (
    Options("zero_optimization", PLANNED, _ZERO_OPTIONS),
    Options("bf16 fp16", PLANNED, _SCALER_OPTIONS),
    Options("compile", SAVES_MEMORY, "backend|disable"),
    Skip("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", PLANNED),
    Options("comms_config monitor_config", LOGGING, "enabled|verbose|tag|csv_monitor"),
    Skip("steps_per_print wall_clock_breakdown _comment", LOGGING),
    Refuse(
        "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping optimizer "
        "scheduler tensor_parallel",
        "DeepSpeed's own value would replace the recipe's; move it there",
        off="auto",
    ),
)

TRAINER: Table = (
    Carry("seed", "training.seed", int, 42),
    Carry("weight_decay", "training.weightDecay", float),
    Carry("max_grad_norm", "training.maxGradNorm", float),
    Carry("adam_beta1", "training.adam.beta1", float),
    Carry("adam_beta2", "training.adam.beta2", float),
    Carry("adam_epsilon", "training.adam.epsilon", float),
    Carry("save_total_limit", "checkpoint.keep", int),
    Carry("trust_remote_code", "model.trustRemoteCode", bool),
    Derive("deepspeed", "Nothing, but its file is read and sorted too", _deepspeed, [("deepspeed.", _DEEPSPEED)]),
    Skip("bf16 fp16 tf32 gradient_checkpointing fsdp local_rank", PLANNED),
    Skip("ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers", PLANNED),
    Options("gradient_checkpointing_kwargs", PLANNED, "use_reentrant|preserve_rng_state"),
    Options("fsdp_config", PLANNED, _FSDP_OPTIONS),
    Skip("torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps", SAVES_MEMORY),
    Skip("dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor low_cpu_mem_usage", LOADING),
    Skip("remove_unused_columns", LOADING),
    Skip("logging_steps include_tokens_per_second", LOGGING),
    Skip("save_strategy save_only_model save_safetensors", "checkpoints are always saved, and can be resumed"),
    Skip("eval_strategy evaluation_strategy", "held-out rows are always evaluated"),
    Refuse("metric_for_best_model", "the held-out loss chooses the best step", off="(eval_)?loss"),
    Refuse("greater_is_better", "the held-out loss chooses the best step"),
    Refuse("resume_from_checkpoint", "another tool's optimizer state cannot be read; set model.uri to its weights"),
    Refuse("hub_model_id hub_strategy hub_revision", "name the repository in output.publish, as hf://owner/name"),
    Refuse("group_by_length dataloader_drop_last auto_find_batch_size", "every row is trained, in random batches"),
    Refuse("neftune_noise_alpha", "there is no NEFTune", off=r"0(\.0)?"),
    Refuse("optim_args optim_target_modules lr_scheduler_kwargs loraplus_lr_ratio", OTHER_OPTIMIZER),
    Derive("fp8", "`runtime.precision`, unless the objective or a quantized base rules it out", _fp8),
    Skip("fp8_enable_fsdp_float8_all_gather", "weights are always gathered in bf16"),
    Refuse("streaming", "datasets are not streamed"),
)
