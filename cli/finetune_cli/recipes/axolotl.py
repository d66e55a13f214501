"""What becomes of each key of an axolotl recipe."""

import re

from finetune_api.passwords import without_passwords
from finetune_cli.recipes import common, templates
from finetune_cli.recipes.addresses import address, find, is_data_file, local_address
from finetune_cli.recipes.common import (
    LOADING,
    LOGGING,
    OTHER_ADAPTER,
    OTHER_LOSS,
    OTHER_OPTIMIZER,
    PLANNED,
    SAVES_MEMORY,
    detected,
    positive,
)
from finetune_cli.recipes.rules import Carry, Derive, Nested, Options, Refuse, Skip, Table, apply_table
from finetune_cli.recipes.sorting import Section

_LENGTH = 512
_LORA_KEYS = (
    "lora_r lora_alpha lora_dropout lora_target_modules lora_target_linear lora_target_parameters "
    "lora_modules_to_save peft_use_rslora"
)
_SPLITTING = "context_parallel_size tensor_parallel_size"
_REPLICATING = "dp_shard_size dp_replicate_size expert_parallel_size"
_TYPES = {
    "causal-lm": ("alpaca", "chat_template", "completion"),
    "dpo": ("chat_template.default",),
    "reward": ("bradley_terry.chat_template",),
}
_TURN_ENDS = {"chatml": "<|im_end|>", "qwen_25": "<|im_end|>", "qwen3": "<|im_end|>", "llama3": "<|eot_id|>"}
_HAS_LLAMA_TOKENS = re.compile(
    r"hf://((meta-llama|NousResearch)/Llama-2-|codellama/|openlm-research/|TinyLlama/|mistralai/Mi[sx]tral-(8x)?7B)"
)
_TRACKER_VARIABLES = ("wandb_project", "mlflow_tracking_uri", "mlflow_experiment_name")
_FROM_FILES = "the model's files name the class"


def _objective(recipe: Section) -> None:
    method = recipe.get("rl", str)
    if method in ("dpo", "ipo"):
        recipe.carry("rl", "training.objective", "dpo")
        if method == "ipo":
            recipe.carry("rl", "training.preference.loss", "ipo")
        Carry("rl_beta", "training.preference.beta", float).apply(recipe)
    elif method:
        recipe.refuse("rl", "only dpo and ipo are converted; grpo, orpo and simpo have other losses or inputs here")
    elif recipe.get("reward_model", bool):
        recipe.carry("reward_model", "training.objective", "reward")
        Skip("num_labels", "a reward model has one output", only="1").apply(recipe)
        Skip("model_type type_of_model", _FROM_FILES, only=r"\w+ForSequenceClassification").apply(recipe)
        return
    if recipe.get("reward_model", bool) is False:
        recipe.skip("reward_model", "is off")
    only = r"\w+For(CausalLM|ConditionalGeneration|ImageTextToText)"
    Skip("model_type type_of_model", _FROM_FILES, only, "there is no such kind of model").apply(recipe)


def _location(source: Section) -> None:
    conversion, path = source.conversion, source.get("path", str)
    if not path:
        source.refuse("path", "a dataset needs a path")
        return
    files = [source.values["data_files"]] if isinstance(source.values.get("data_files"), str) else None
    files = files or source.get("data_files", list[str], [])
    if len(files) > 1:
        source.refuse("data_files", "a source is one file, folder or glob; list each file as a dataset")
    uri, keys = address(conversion, path, "hf://datasets/"), "path"
    if files and (path in ("json", "csv", "parquet", "text", "arrow") or "://" not in uri) and not is_data_file(path):
        uri, keys = local_address(conversion, find(conversion, files[0]) or files[0]), "path data_files"
    elif uri.startswith("hf://"):
        revision = source.get("revision", str)
        uri += (f"@{revision}" if revision else "") + (f"/{files[0]}" if files else "")
        keys = "path revision data_files"
    source.carry(keys, "uri", uri)
    if uri.startswith("hf://") or not is_data_file(uri):
        Carry("name", "subset", str).apply(source)
    if source.get("split", str) == "train" and is_data_file(uri):
        source.implied("split", "a file is read whole")
    else:
        Carry("split", "split", str).apply(source)


def _columns(source: Section) -> None:
    objective = source.conversion.value("training.objective") or "causal-lm"
    kind = source.values.get("type")
    if kind not in _TYPES[objective]:
        source.refuse("type", f"with this objective, only {', '.join(_TYPES[objective])} can be converted")
    elif kind == "alpaca":
        source.implied("type", f"model.chatTemplate; {templates.ALPACA_NOTE}")
    elif kind == "completion":
        source.carry("type field", "columns.text", source.get("field", str, "text"))
    elif kind == "chat_template":
        source.carry("type field_messages", "columns.messages", source.get("field_messages", str, "messages"))
    elif objective == "reward":
        source.carry("type", "columns", {"prompt": "input", "chosen": "chosen", "rejected": "rejected"})
    else:
        source.carry("type field_messages", "columns.prompt", source.get("field_messages", str, "messages"))
        for name in ("chosen", "rejected"):
            source.carry(f"field_{name}", f"columns.{name}", source.get(f"field_{name}", str, name))


def _datasets(recipe: Section) -> None:
    entries = recipe.get("datasets", list[dict[object, object]], [])
    for index, values in enumerate(entries):
        prefix = common.source_prefix(recipe, "datasets", index, len(entries))
        recipe.conversion.sources.append(recipe.child("datasets", values, f"datasets[{index}].", prefix))
    _template(recipe)
    for source in recipe.conversion.sources:
        apply_table(_DATASET, source)
    common.carry_held_out_fraction(recipe, "val_set_size")
    if tests := recipe.get("test_datasets", list[dict[object, object]]):
        if len(tests) > 1 or not any(tests[0].get("type") == entry.get("type") for entry in entries):
            recipe.refuse("test_datasets", "there is one held-out dataset, of the training set's type")
        else:
            test = recipe.child("test_datasets", tests[0], "test_datasets[0].", "dataset.")
            common.carry_evaluation_set(recipe, "test_datasets", lambda: apply_table(_DATASET, test))


def _template(recipe: Section) -> None:
    """A job has one template, whereas each of axolotl's datasets may have its own."""
    keys, sources = "chat_template chat_template_jinja", recipe.conversion.sources
    alpacas = [source for source in sources if source.values.get("type") == "alpaca"]
    chats = [source for source in sources if "chat_template" in str(source.values.get("type"))]
    owners = [source if any(map(source.has, keys.split())) else recipe for source in chats]
    if alpacas and not chats:
        for source in alpacas:
            source.carry("type", "model.chatTemplate", "alpaca", templates.ALPACA_NOTE)
    if all(owner is not recipe for owner in owners):
        recipe.skip(keys, "no dataset uses it, and the export gets the template that was trained")
    if not chats:
        return
    for source in alpacas:
        source.refuse("type", "a job has one template, so Alpaca's prompt cannot be mixed with chats")
    first = owners[0]
    for owner in owners:
        if any(owner.values.get(key) != first.values.get(key) for key in keys.split()):
            owner.refuse(keys, "a job has one template for all of its datasets")
        elif owner is not first:
            owner.implied(keys, "as for the first dataset")
    text = first.get("chat_template_jinja", str)
    name = first.get("chat_template", str, "jinja" if text else "tokenizer_default")
    if name == "jinja" and text:
        file = None if "{" in text else find(recipe.conversion, text) or text
        first.carry(keys, "model.chatTemplate", local_address(recipe.conversion, file) if file else text)
    elif name == "tokenizer_default":
        first.implied("chat_template", "the model's own template")
    else:
        templates.carry_template(first, "chat_template", templates.AXOLOTL)
    if len(chats) == len(sources):
        recipe.conversion.turn_end = _TURN_ENDS.get(name)


def _tokens(recipe: Section) -> None:
    added = recipe.get("tokens", list[str], [])
    if values := recipe.get("special_tokens", dict):
        special = apply_table(_SPECIAL_TOKENS, recipe.child("special_tokens", values))
        added += special.get("additional_special_tokens", list[str], [])
        if special.has("additional_special_tokens"):
            special.carry("additional_special_tokens", "model.specialTokens", list(dict.fromkeys(added)))
    if recipe.has("tokens"):
        recipe.carry("tokens", "model.specialTokens", list(dict.fromkeys(added)), common.AS_SPECIAL)


def _named_tokens(special: Section) -> None:
    """A job cannot set the tokenizer's bos, eos or unk token, so these keys pass only if they change nothing."""
    conversion = special.conversion
    own = common.local_settings(special, "tokenizer_config.json")
    if _HAS_LLAMA_TOKENS.match(conversion.value("model.uri") or ""):
        own = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    special.implied("additional_special_tokens", "model.specialTokens")
    for key in filter(special.has, ("bos_token", "eos_token", "unk_token")):
        token = own[key].get("content") if isinstance(own.get(key), dict) else own.get(key)
        if special.values[key] == token:
            special.skip(key, "is the tokenizer's own")
        elif key == "eos_token" and special.values[key] == conversion.turn_end:
            special.implied(key, "each answer ends with the template's end token")
        else:
            special.refuse(key, "the tokenizer's named tokens are kept; remove this key if it only repeats one")


def _quantization(recipe: Section, adapter: str | None) -> None:
    """axolotl quantizes to 4 bits only for the adapter qlora, and to 8 bits only for lora."""
    formats = {"qlora": ("load_in_4bit", "nf4", ""), "lora": ("load_in_8bit", "int8", common.ONLY_WEIGHTS)}
    is_quantized = False
    for own_adapter, (key, name, note) in formats.items():
        if recipe.get(key, bool) and adapter == own_adapter:
            is_quantized = True
            recipe.carry(f"{key} quantize_moe_experts", "model.quantization", name, note)
            if recipe.get("quantize_moe_experts", bool) is False:
                recipe.refuse("quantize_moe_experts", f"{name} also quantizes the experts")
        else:
            Refuse(key, f"needs adapter: {own_adapter}").apply(recipe)
    if not is_quantized:
        Refuse("quantize_moe_experts", "needs load_in_4bit or load_in_8bit").apply(recipe)


def _lora(recipe: Section) -> None:
    adapter = recipe.get("adapter", str)
    _quantization(recipe, adapter)
    if adapter not in ("lora", "qlora"):
        if adapter:
            recipe.refuse("adapter", OTHER_ADAPTER)
        recipe.skip(_LORA_KEYS, common.NO_LORA)
        return
    recipe.carry("adapter", "lora", {})
    rank, alpha = recipe.get("lora_r", int), recipe.get("lora_alpha", float)
    for key in ("lora_r", "lora_alpha"):
        if not recipe.has(key):
            recipe.refuse(key, "axolotl has no default for it")
    Carry("lora_r", "lora.rank", int).apply(recipe)
    common.carry_lora_scale(recipe, "lora_alpha", rank or 16, 32 if alpha is None else alpha, "peft_use_rslora")
    common.carry_lora_dropout(recipe, is_switched_off=bool(recipe.conversion.value("training.objective")))
    Carry("lora_modules_to_save", "lora.trainModules", list[str]).apply(recipe)
    _lora_targets(recipe)


def _lora_targets(recipe: Section) -> None:
    key = "lora_target_modules"
    is_pattern = isinstance(recipe.values.get(key), str)
    modules = [recipe.values[key]] if is_pattern and recipe.has(key) else recipe.get(key, list[str], [])
    if recipe.get("lora_target_linear", bool) or (is_pattern and modules == ["all-linear"]):
        if any(re.search("embed|lm_head|wte|conv", name) for name in modules):
            recipe.refuse(key, "only the linear layers below the head can be adapted")
        recipe.implied(f"lora_target_linear {key}", "all linear layers are adapted by default")
    elif modules:
        recipe.carry(key, *(("lora.targetPattern", modules[0]) if is_pattern else ("lora.targetModules", modules)))
    else:
        recipe.refuse(key, "without it PEFT chooses layers by the model's family; name them")
    recipe.skip("lora_target_linear", "is off")
    if parameters := recipe.get("lora_target_parameters", list[str]):
        are_all = {name.removeprefix("mlp.") for name in parameters} == {"experts.gate_up_proj", "experts.down_proj"}
        if are_all and not recipe.conversion.value("lora.dropout"):
            recipe.carry("lora_target_parameters", "lora.experts", True)
        else:
            recipe.refuse("lora_target_parameters", "only both weights of all experts can be adapted, without dropout")
    if recipe.get("lora_target_linear", bool) and not {"gate_proj", "w1", "all-linear"}.intersection(modules):
        common.check_experts(recipe, "lora_target_linear", None)
    else:
        common.check_experts(recipe, key, modules)


def _frozen(recipe: Section) -> None:
    """axolotl matches a pattern at the start of a name. A dot in it is a literal dot, unless a plus follows."""
    key = "unfrozen_parameters"
    patterns = recipe.get(key, list[str], [])
    if any(re.search(r"\[\d*:\d*]$|\$\[\d+]$", pattern) for pattern in patterns):
        recipe.refuse(key, "a part of a tensor cannot be frozen")
    elif "lm_head" not in str(patterns) and not all(re.search(r"layers|blocks|\.h\b", name) for name in patterns):
        recipe.refuse(key, "a frozen head would also freeze an embedding that is tied to it; list lm_head too")
    elif patterns and not recipe.has("adapter"):
        trained = "|".join(re.sub(r"\.(?!\+)", r"\\.", pattern) for pattern in patterns)
        recipe.carry(key, "training.freeze", [f"(?!{trained}).*"])


def _images(recipe: Section) -> None:
    recipe.skip("freeze_mm_modules", common.FROZEN_TOWER)
    if not recipe.has("processor_type"):
        return
    common.refuse_other_image_family(recipe, "processor_type")
    key = "lora_target_modules" if recipe.has("adapter") else "unfrozen_parameters"
    targets = recipe.values.get(key) if isinstance(recipe.values.get(key), list) else [recipe.values.get(key)]
    outside = "language_model|text_model|lm_head|embed_tokens"
    if re.search(r"/Qwen3(-VL|\.)", recipe.conversion.value("model.uri") or ""):
        outside += r"|^\w+_proj$"  # No layer of their towers has such a name.
    spares_tower = all(re.search(outside, str(name)) and "vis" not in str(name) for name in targets or [None])
    if not recipe.get("freeze_mm_modules", bool) and (not spares_tower or recipe.get("lora_target_linear", bool)):
        recipe.refuse("processor_type", f"{common.FROZEN_TOWER} here; to agree, set freeze_mm_modules")
    recipe.skip("processor_type", _FROM_FILES)


def _config(recipe: Section) -> None:
    key = "overrides_of_model_config" if recipe.has("overrides_of_model_config") else "model_config"
    values = recipe.get(key, dict, {})
    if values.get("output_router_logits") or values.get("router_aux_loss_coef"):
        recipe.refuse(key, "a router's auxiliary loss is always off")
    elif values:
        recipe.carry(key, "model.configOverrides", values)


def _trained_tokens(recipe: Section) -> None:
    key, kinds = "train_on_inputs", [source.values.get("type") for source in recipe.conversion.sources]
    if recipe.conversion.value("training.objective") or all(kind == "completion" for kind in kinds):
        recipe.skip(key, "has no effect on plain text or pairs")
    else:
        note = "the headers of turns are trained too" if "chat_template" in kinds and recipe.get(key, bool) else ""
        Carry(key, "dataset.trainOn", bool, values={True: "all", False: "answers"}, note=note).apply(recipe)


def _length(recipe: Section) -> None:
    recipe.carry("sequence_len", "training.maxLength", recipe.get("sequence_len", int, _LENGTH))
    key = "excess_length_strategy"
    Carry(key, "training.truncate", str, "drop", {"drop": False, "truncate": True}).apply(recipe)
    recipe.carry(key, "dataset.ignore", ["longRows"])


def _batch(recipe: Section) -> None:
    micro = positive(recipe, "micro_batch_size", 1)
    keys = "micro_batch_size gradient_accumulation_steps sample_packing"
    size = micro * positive(recipe, "gradient_accumulation_steps", max(1, positive(recipe, "batch_size", 1) // micro))
    if recipe.has("gradient_accumulation_steps"):
        Skip("batch_size", "equals the batch", str(size), "disagrees with gradient_accumulation_steps").apply(recipe)
    elif size == recipe.get("batch_size", int):
        keys = "batch_size sample_packing"
        recipe.skip("micro_batch_size", PLANNED)
    else:
        keys += " batch_size"
    pack = recipe.get("sequence_len", int, _LENGTH) if recipe.get("sample_packing", bool) else None
    replicating = "ray_num_workers" if recipe.get("use_ray", bool) else _REPLICATING
    common.carry_batch(recipe, keys, size, pack, splitting=_SPLITTING, replicating=replicating)
    recipe.skip(f"ray_num_workers {_REPLICATING}", PLANNED)


def _schedule(recipe: Section) -> None:
    common.carry_duration(recipe, "num_epochs", 1)
    if not recipe.has("learning_rate"):
        recipe.refuse("learning_rate", "axolotl has no default for it")
    steps = recipe.get("warmup_steps", float)
    if steps is None and not recipe.has("warmup_ratio") and recipe.get("lr_scheduler", str) != "constant":
        recipe.carry("warmup_ratio", "training.warmupRatio", 0.03, f"{common.RAMP}, and is not limited to 100 steps")
    else:
        common.carry_warmup(recipe, "lr_scheduler", 2 if steps == 1 else steps)  # axolotl turns 1 into 2.
    if recipe.get("lr_scheduler", str, "cosine") == "cosine":
        Carry("cosine_min_lr_ratio", "training.minLearningRateRatio", float).apply(recipe)
    recipe.skip("cosine_min_lr_ratio", "has no effect with this schedule")


def _intervals(recipe: Section) -> None:
    best = bool(recipe.get("load_best_model_at_end", bool) or recipe.get("early_stopping_patience", int))
    common.carry_intervals(recipe, "early_stopping_patience", selects_best=best)


def _trackers(recipe: Section) -> None:
    switches = {"wandb": "use_wandb wandb_project", "mlflow": "use_mlflow mlflow_tracking_uri mlflow_experiment_name"}
    switches["tensorboard"] = "use_tensorboard"
    keys = {name: [key for key in own.split() if recipe.values.get(key)] for name, own in switches.items()}
    if used := [name for name in keys if keys[name]]:
        given = " ".join(key for name in used for key in keys[name])
        recipe.carry(given, "monitoring.trackers", used)
    variables = {key: value for key in _TRACKER_VARIABLES if (value := recipe.get(key, str))}
    if any(without_passwords(value) != value for value in variables.values()):
        recipe.refuse("mlflow_tracking_uri", "holds a password; put that into a Secret")
    elif variables:
        env = [{"name": key.upper(), "value": value} for key, value in variables.items()]
        recipe.carry(" ".join(variables), "pod.env", env, "add the tracker's credentials from a Secret")
    recipe.skip(" ".join(switches.values()), "is off")


_ROLES: Table = tuple(detected(role, names) for role, names in common.ROLES.items())
_DATASET: Table = (
    Derive("path data_files revision name split", "`uri`, `subset` and `split`, of `dataset` or its `mix`", _location),
    Derive(
        "type field field_messages field_chosen field_rejected chat_template chat_template_jinja",
        "`columns` and `model.chatTemplate`. The types are "
        + ", ".join(f"`{name}`" for names in _TYPES.values() for name in names),
        _columns,
    ),
    Nested(
        "message_property_mappings", (detected("role", ("role", "from")), detected("content", ("content", "value")))
    ),
    Nested("roles", _ROLES),
    detected("message_field_role", ("role", "from")),
    detected("message_field_content", ("content", "value")),
    detected("field_thinking template_thinking_key", ("reasoning_content", "thinking")),
    detected("field_tools", ("tools", "functions")),
    Skip("ds_type", "the file's suffix decides"),
    Refuse("roles_to_train", "answers are trained, or with train_on_inputs everything", off="assistant|gpt"),
    Refuse("train_on_eos train_on_eot", "each trained answer's end token is trained", off="turn"),
    Refuse(
        "message_field_training message_field_training_detail",
        "only train and train_detail are read",
        "train(_detail)?",
    ),
    Refuse("drop_system_message split_thinking input_transform", "rows are not rewritten"),
    Refuse("shards shards_idx", "use a slice in split"),
    Refuse("trust_remote_code", "dataset scripts are never run"),
)
_SPECIAL_TOKENS: Table = (
    Derive(
        "bos_token eos_token unk_token additional_special_tokens",
        "Only the last is added. The others must be known to be the tokenizer's, or to end the template's turns",
        _named_tokens,
    ),
    Skip("pad_token", "padding is never trained"),
)
_ATTENTION = r"eager|sdpa|xformers|flex_attention|flash_attention_[234]|kernels-community/(vllm-)?flash-attn\d?"
_PLUGINS = r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels|expert_parallel|swanlab)\.\w+Plugin"

TABLE: Table = (
    Derive("base_model", "`model.uri`", lambda recipe: common.carry_model(recipe, "base_model")),
    Carry("revision_of_model", "model.revision", str),
    Derive("output_dir", "`output.uri`", lambda recipe: common.carry_output(recipe, "model-out")),
    Derive(
        "rl rl_beta reward_model num_labels model_type type_of_model",
        "`training.objective` and `training.preference`, for `dpo`, `ipo` and reward models",
        _objective,
    ),
    Derive(
        "datasets test_datasets val_set_size chat_template chat_template_jinja",
        "`dataset`, with `evalUri` or `evalFraction`, and `model.chatTemplate`",
        _datasets,
        [("datasets[].", _DATASET)],
    ),
    Derive("tokens special_tokens", "`model.specialTokens`", _tokens, [("special_tokens.", _SPECIAL_TOKENS)]),
    Derive("model_config overrides_of_model_config", "`model.configOverrides`", _config),
    Derive("train_on_inputs", "`dataset.trainOn: all`", _trained_tokens),
    Derive(
        "sequence_len excess_length_strategy",
        f"`training.maxLength`, by default {_LENGTH}. By default `training.truncate: false` drops longer rows",
        _length,
    ),
    Derive(
        f"adapter load_in_4bit load_in_8bit quantize_moe_experts {_LORA_KEYS}",
        "`lora` and `model.quantization`. For rsLoRA, `alpha` is multiplied by the square root of the rank",
        _lora,
    ),
    Derive("unfrozen_parameters", "`training.freeze`, with a pattern for all other parameters", _frozen),
    Derive("processor_type freeze_mm_modules", "Nothing, if the recipe also leaves the vision tower frozen", _images),
    Derive(
        "micro_batch_size gradient_accumulation_steps batch_size sample_packing ray_num_workers "
        f"{_SPLITTING} {_REPLICATING}",
        "`training.batchSize`, or with packing `training.tokensPerStep`",
        _batch,
    ),
    Carry("learning_rate", "training.learningRate", float),
    Carry("lr_scheduler", "training.schedule", str, values=common.SCHEDULES),
    Derive(
        "num_epochs max_steps warmup_steps warmup_ratio cosine_min_lr_ratio",
        "`epochs`, `maxSteps`, `warmupSteps`, `warmupRatio` and `minLearningRateRatio` of `training`",
        _schedule,
    ),
    Derive(
        "save_steps eval_steps early_stopping_patience load_best_model_at_end",
        common.INTERVAL_FIELDS,
        _intervals,
    ),
    Derive(
        "use_wandb wandb_project use_mlflow mlflow_tracking_uri mlflow_experiment_name use_tensorboard",
        "`monitoring.trackers`, and the trackers' variables in `pod.env`",
        _trackers,
    ),
    *common.TRAINER,
    Skip("optimizer", "is AdamW, whose state is kept in fp32 here", common.ADAMW, OTHER_OPTIMIZER),
    Skip("plugins", "only adds kernels, sharding or logs", _PLUGINS, "plugins are not run"),
    Skip("tokenizer_type", _FROM_FILES, r"(Auto|Llama|CodeLlama|GPT2)Tokenizer(Fast)?"),
    Skip("eot_tokens", "the template's own end token is always trained"),
    Skip("attn_implementation", PLANNED, _ATTENTION, "attention is always exact, and never quantized"),
    Skip(
        "flash_attention sdp_attention xformers_attention flex_attention eager_attention flash_optimum sdpa_varlen "
        "gemma4_hybrid_attn_impl experts_implementation bfloat16 float16 float32 torch_dtype ddp fsdp_version "
        "fsdp_final_state_dict_type expert_parallel_backend "
        "expert_parallel_num_nvl_bytes heads_k_stride ring_attn_func use_ray eval_batch_size "
        "eval_sample_packing pad_to_sequence_len pad_to_multiple_of batch_flattening sample_packing_group_size "
        "sample_packing_bin_size sample_packing_eff_est total_num_tokens",
        PLANNED,
    ),
    Options("device_map max_memory gpu_memory_limit", PLANNED, r"\d*|cpu|disk"),
    Options("flex_attn_compile_kwargs", PLANNED, "dynamic|mode|fullgraph"),
    Options("selective_checkpointing", PLANNED, "save|save_sliding_window|recompute_layer_types|offload"),
    Nested("bnb_config_kwargs", [Skip("bnb_4bit_use_double_quant", common.DOUBLE_QUANTIZATION)]),
    Skip(
        "liger_rope liger_rms_norm liger_rms_norm_gated liger_layer_norm liger_swiglu liger_glu_activation "
        "liger_cross_entropy liger_fused_linear_cross_entropy cut_cross_entropy chunked_cross_entropy lora_mlp_kernel "
        "lora_qkv_kernel lora_o_kernel lora_embedding_kernel use_kernels use_scattermoe use_sonicmoe fused_attn_kernel "
        "flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_mlp tiled_mlp activation_offloading "
        "layer_offloading embeddings_skip_upcast lora_on_cpu precompute_ref_log_probs gc_steps",
        SAVES_MEMORY,
    ),
    Skip(
        "dataset_prepared_path dataset_num_proc dataset_processes dataset_keep_in_memory skip_prepare_dataset "
        "hf_use_auth_token experimental_skip_move_to_device qlora_sharded_model_loading base_model_ignore_patterns "
        "tokenizer_use_fast lora_fan_in_fan_out torchdistx_path strict",
        LOADING,
    ),
    Skip("model_quantization_config", "a quantized checkpoint is dequantized as it loads", "Mxfp4Config"),
    Nested("model_quantization_config_kwargs", [Skip("dequantize", "it always is", "true")]),
    Skip("resize_token_embeddings_to_32x", "only pads the vocabulary with unused rows, for speed"),
    Skip("eta_min adam_eps", "axolotl does not read it"),
    Skip("shuffle_merged_datasets shuffle_before_merging_datasets", "rows are shuffled in each epoch, as in axolotl"),
    Skip("saves_per_epoch save_first_step auto_resume_from_checkpoints", "checkpoints are saved and resumed unasked"),
    Skip("evals_per_epoch", "a run is evaluated four times; see monitoring.evalEverySteps"),
    Skip("loss_watchdog_threshold loss_watchdog_patience", "only aborts a failed run; here a high loss stops nothing"),
    Skip(
        "wandb_name wandb_entity wandb_watch wandb_log_model wandb_run_id wandb_mode mlflow_run_name "
        "trackio_project_name trackio_run_name trackio_space_id use_swanlab swanlab_project swanlab_experiment_name "
        "swanlab_description swanlab_mode swanlab_workspace swanlab_api_key swanlab_log_model swanlab_log_completions "
        "swanlab_completion_log_interval swanlab_completion_max_buffer use_otel_metrics otel_metrics_host "
        "otel_metrics_port eval_table_size eval_max_new_tokens profiler_steps include_tkps debug",
        LOGGING,
    ),
    Refuse(
        "gptq gptq_groupsize gptq_model_v1 qat quantization use_onebitllms nvfp4_merge_aware dsv4_fp4_grouped_mode",
        "there is no such quantization",
    ),
    Refuse("lora_model_dir", "to continue an adapter, set model.uri to it"),
    Refuse(
        "peft peft_use_dora peft_layers_to_transform peft_layer_replication lora_rank_pattern lora_alpha_pattern "
        "relora",
        OTHER_ADAPTER,
    ),
    Refuse("embedding_lr embedding_lr_scale lr_groups lisa_n_layers lr_quadratic_warmup", OTHER_OPTIMIZER),
    Refuse("cosine_constant_lr_ratio", "there is no such schedule", off=r"0(\.0)?"),
    Refuse(
        "use_eaft ebft diffusion process_reward_model center_rewards_coefficient dpo_label_smoothing "
        "liger_use_token_scaling",
        OTHER_LOSS,
    ),
    Refuse("trl vllm", "write graders and training.reinforcement yourself"),
    Refuse("pretraining_dataset", "datasets are not streamed; list it in datasets with type: completion"),
    Refuse(
        "dataset_exact_deduplication min_sample_len curriculum_sampling sample_packing_sequentially "
        "max_packed_sequence_len",
        "rows are not filtered or ordered in this way",
    ),
    Refuse("chat_template_kwargs default_system_message", "put these into the rows, or use dataset.system"),
    Refuse(
        "tokenizer_config tokenizer_legacy tokenizer_use_mistral_common added_tokens_overrides fix_untrained_tokens",
        "the model's own tokenizer is used, through transformers",
    ),
    Refuse(
        "base_model_config cls_model_config reinit_weights llama4_linearized_experts",
        "the model is loaded as its files describe it",
    ),
    Refuse("image_size image_resize_algorithm", "the model's processor resizes images; see model.maxImagePixels"),
    Refuse("push_dataset_to_hub", "nothing is uploaded to the hub"),
)
