"""What becomes of each key of a LLaMA-Factory recipe, and of the entries of dataset_info.json that it names."""

from typing import Any

from finetune_cli.recipes import common, templates
from finetune_cli.recipes.addresses import find, is_data_file, local_address
from finetune_cli.recipes.common import (
    LOADING,
    LOGGING,
    OTHER_ADAPTER,
    OTHER_LOSS,
    OTHER_OPTIMIZER,
    PLANNED,
    SAVES_MEMORY,
    positive,
)
from finetune_cli.recipes.reading import read_mapping
from finetune_cli.recipes.rules import Carry, Derive, Nested, Options, Refuse, Skip, Table, apply_table
from finetune_cli.recipes.sorting import Section

_LENGTH = 2048
_IMAGE_PIXELS = 768 * 768
_INDEX = "dataset_info.json"
_LORA_KEYS = "lora_rank lora_alpha lora_dropout lora_target additional_target use_rslora"
_PAIR_KEYS = "pref_loss pref_beta simpo_gamma"
_SPLITTING = "tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size"
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_JOINED = "a blank line precedes the input, where LLaMA-Factory has one line break"


def _objective(recipe: Section) -> None:
    stage, loss = recipe.get("stage", str, "sft"), recipe.get("pref_loss", str, "sigmoid")
    if stage in ("sft", "pt"):
        recipe.implied("stage", "the objective causal-lm")
    elif stage == "rm":
        recipe.carry("stage", "training.objective", "reward")
    elif stage != "dpo":
        recipe.refuse("stage", "only pt, sft, dpo and rm can be expressed")
    elif loss in ("orpo", "simpo"):
        recipe.carry("stage pref_loss", "training.objective", loss)
        Carry("pref_beta", "training.preference.beta", float, 0.1).apply(recipe)
        if loss == "simpo":
            Carry("simpo_gamma", "training.preference.gamma", float, 0.5).apply(recipe)
    else:
        recipe.carry("stage", "training.objective", "dpo")
        losses = {name: name for name in ("sigmoid", "hinge", "ipo")}
        Carry("pref_loss", "training.preference.loss", str, values=losses).apply(recipe)
        Carry("pref_beta", "training.preference.beta", float).apply(recipe)
    recipe.skip(_PAIR_KEYS, "has no effect with this objective")


def _datasets(recipe: Section) -> None:
    conversion, names = recipe.conversion, recipe.names("dataset")
    folder = recipe.get("dataset_dir", str, "data")
    file = find(conversion, f"{folder}/{_INDEX}")
    if folder == "ONLINE":
        index = {name: {"hf_hub_url": name} for name in names + recipe.names("eval_dataset")}
    elif file:
        index = read_mapping(file)
    else:
        recipe.refuse("dataset dataset_dir", f"{_INDEX} is not in {folder}; set dataset_dir to its folder")
        return
    conversion.data_folder = file.parent if file else None
    conversion.is_plain_text = recipe.get("stage", str) == "pt"

    def convert(key: str, name: str, prefix: str) -> None:
        if isinstance(index.get(name), dict):
            source = recipe.child(key, index[name], f"{_INDEX}:{name}.", prefix)
            apply_table(_DATASET, source)
        else:
            recipe.refuse(key, f"{_INDEX} does not describe {name}")

    recipe.implied("dataset dataset_dir", f"dataset, as {_INDEX} describes it")
    for number, name in enumerate(names):
        convert("dataset", name, common.source_prefix(recipe, "dataset", number, len(names)))
    if not names:
        recipe.refuse("dataset", "a recipe for training names a dataset")
    common.carry_held_out_fraction(recipe, "val_size")
    if len(held_out := recipe.names("eval_dataset")) > 1:
        recipe.refuse("eval_dataset", "there is one held-out dataset")
    elif held_out:
        common.carry_evaluation_set(recipe, "eval_dataset", lambda: convert("eval_dataset", held_out[0], "dataset."))


def _location(source: Section) -> None:
    conversion = source.conversion
    if name := source.get("hf_hub_url", str):
        uri = "/".join(filter(None, [f"hf://datasets/{name}", source.get("folder", str)]))
        source.carry("hf_hub_url folder", "uri", uri)
        Carry("subset", "subset", str).apply(source)
        source.skip("ms_hub_url om_hub_url file_name", "hf_hub_url comes first")
    elif source.has("ms_hub_url") or source.has("om_hub_url"):
        source.refuse("ms_hub_url om_hub_url", "only the Hugging Face hub is read")
        return
    elif (name := source.get("file_name", str)) and conversion.data_folder:
        source.carry("file_name", "uri", uri := local_address(conversion, conversion.data_folder / name))
    else:
        source.refuse("file_name", "a dataset needs file_name or hf_hub_url")
        return
    if source.get("split", str) == "train" and is_data_file(uri):
        source.implied("split", "a file is read whole")
    else:
        Carry("split", "split", str).apply(source)


def _columns(source: Section) -> None:
    """Once an entry has `columns`, LLaMA-Factory reads only the columns that are named there."""
    conversion, layout = source.conversion, source.get("formatting", str, "alpaca")
    if layout not in ("alpaca", "sharegpt", "openai"):
        source.refuse("formatting", "only alpaca, sharegpt and openai can be expressed")
        return
    has_pairs = conversion.value("training.objective") is not None
    if source.get("ranking", bool, False) != has_pairs:
        source.refuse("ranking", "pairs go with the stages dpo and rm, and only with those")
    source.implied("formatting ranking", "is detected in the rows")
    given = source.get("columns", dict)
    defaults: dict[Any, Any] = _ALPACA if layout == "alpaca" else {"messages": "conversations"}
    columns = source.child("columns", given) if given else Section(dict(defaults), conversion, prefix=source.prefix)
    first = "prompt" if layout == "alpaca" else "messages"
    if conversion.is_plain_text:
        fields = {first: "text"}
    elif has_pairs:
        fields = {first: "prompt", "chosen": "chosen", "rejected": "rejected"}
    else:
        fields = {"prompt": "prompt", "response": "completion"} if layout == "alpaca" else {"messages": "messages"}
    if "response" in fields and all(columns.values.get(key) == name for key, name in _ALPACA.items()):
        # `dataset.columns` cannot name a second part of the prompt, but Alpaca's own names are detected.
        columns.implied("prompt query response", "is detected in the rows")
        Skip("history", "is detected in the rows", "history", "only a column named history is read").apply(columns)
        source.note("hf_hub_url file_name", _JOINED)
        fields = {}
    for key, field in (fields | ({"images": "images"} if columns.has("images") else {})).items():
        if name := columns.get(key, str):
            columns.carry(key, f"columns.{field}", name)
        else:
            (columns if given else source).refuse(key if given else "columns", f"the column for {key} must be named")
    conversion.has_images |= columns.has("images")
    for key in filter(columns.has, ("query", "history")):
        if not given and conversion.is_plain_text:
            source.refuse("columns", "by default the text is instruction and input joined; name one column as prompt")
        elif key not in columns.verdicts:
            columns.refuse(key, "is read only beside instruction, input and output; merge it into the prompt")
    apply_table(_COLUMNS, columns)


def _template(recipe: Section) -> None:
    if recipe.conversion.is_plain_text:
        recipe.skip("template default_system train_on_prompt mask_history", "has no effect on plain text")
        return
    template = templates.carry_template(recipe, "template", templates.LLAMA_FACTORY) if recipe.has("template") else None
    if system := recipe.get("default_system", str):
        recipe.carry("default_system", "dataset.system", system)
    elif recipe.values.get("default_system") == "":
        recipe.refuse("default_system", "a template's own system prompt cannot be switched off")
    elif template and template.system:
        recipe.carry("template", "dataset.system", template.system)
    chosen = {
        key: part for key, part in (("train_on_prompt", "all"), ("mask_history", "last")) if recipe.get(key, bool)
    }
    if len(chosen) > 1 or (chosen and recipe.conversion.value("training.objective")):
        recipe.refuse(" ".join(chosen), "at most one of train_on_prompt and mask_history applies, and only to sft")
    for key, part in chosen.items():
        recipe.carry(key, "dataset.trainOn", part)
    recipe.skip("train_on_prompt mask_history", "is off")


def _images(recipe: Section) -> None:
    if recipe.conversion.has_images:
        Carry("image_max_pixels", "model.maxImagePixels", int, _IMAGE_PIXELS).apply(recipe)
        common.refuse_other_image_family(recipe, "dataset")
        if recipe.conversion.value("training.objective"):
            recipe.refuse("dataset", "pairs cannot have images")
    recipe.skip("image_max_pixels", "no dataset has images")


def _tokens(recipe: Section) -> None:
    keys = "add_tokens add_special_tokens"
    if tokens := [token for key in keys.split() for token in recipe.names(key)]:
        recipe.carry(keys, "model.specialTokens", tokens, common.AS_SPECIAL if recipe.has("add_tokens") else "")
    recipe.skip("resize_vocab", "the embeddings grow when new tokens need it")


def _lora(recipe: Section) -> None:
    method = recipe.get("finetuning_type", str, "lora")
    if method != "lora":
        if method != "full":
            recipe.refuse("finetuning_type", "only lora and full are converted; for freeze, write training.freeze")
        recipe.implied("finetuning_type", "all weights are trained by default")
        recipe.skip(_LORA_KEYS, common.NO_LORA)
        return
    recipe.carry("finetuning_type", "lora", {})
    recipe.carry("lora_rank", "lora.rank", rank := recipe.get("lora_rank", int, 8))
    common.carry_lora_scale(recipe, "lora_alpha", rank, recipe.get("lora_alpha", float) or 2 * rank, "use_rslora")
    common.carry_lora_dropout(recipe, is_switched_off=recipe.get("stage", str) == "dpo")
    if (targets := recipe.names("lora_target")) in ([], ["all"]):
        recipe.implied("lora_target", "all linear layers are adapted by default")
    else:
        recipe.carry("lora_target", "lora.targetModules", targets)
    if modules := recipe.names("additional_target"):
        recipe.carry("additional_target", "lora.trainModules", modules)
    elif recipe.get("resize_vocab", bool) or recipe.conversion.value("model.specialTokens"):
        keys, note = "resize_vocab add_tokens add_special_tokens", "LLaMA-Factory then trains both in full"
        recipe.carry(keys, "lora.trainModules", ["embed_tokens", "lm_head"], note)
    Carry("quantization_bit", "model.quantization", int, values={4: "nf4", 8: "int8"}).apply(recipe)
    if recipe.conversion.value("model.quantization") == "int8":
        recipe.note("quantization_bit", common.ONLY_WEIGHTS)
    common.check_experts(recipe, "lora_target", None if targets in ([], ["all"]) else targets)


def _batch(recipe: Section) -> None:
    length, is_text = recipe.get("cutoff_len", int, _LENGTH), recipe.conversion.is_plain_text
    note = "a longer text is split" if is_text else "a longer row loses its end; LLaMA-Factory shortens both its turns"
    recipe.carry("cutoff_len", "training.maxLength", length, note)
    is_neat = recipe.get("neat_packing", bool, False)
    packs = (is_neat or recipe.get("packing", bool, is_text)) and not recipe.conversion.value("training.objective")
    size = positive(recipe, "per_device_train_batch_size", 8) * positive(recipe, "gradient_accumulation_steps", 1)
    keys = "per_device_train_batch_size gradient_accumulation_steps packing neat_packing"
    common.carry_batch(
        recipe, keys, size, length if packs else None, splitting=_SPLITTING, replicating="ray_num_workers"
    )
    if packs and not is_neat:
        recipe.note(keys, "packed rows never attend to each other here")


def _schedule(recipe: Section) -> None:
    common.carry_duration(recipe, "num_train_epochs", 3)
    common.carry_warmup(recipe, "lr_scheduler_type", recipe.get("warmup_steps", float) or None)


def _intervals(recipe: Section) -> None:
    best = recipe.get("load_best_model_at_end", bool, False)
    common.carry_intervals(recipe, "early_stopping_steps", selects_best=best)


def _trackers(recipe: Section) -> None:
    if names := [name for name in recipe.names("report_to") if name in ("wandb", "mlflow", "tensorboard")]:
        recipe.carry("report_to", "monitoring.trackers", names, "set the trackers' own variables in pod.env")
    recipe.skip("report_to", LOGGING)


_COLUMNS: Table = (
    Derive("prompt query response history messages chosen rejected images", "`columns`", lambda _: None),
    common.detected("system", ("system", "system_prompt")),
    common.detected("tools", ("tools", "functions")),
    Refuse("videos audios", "audio and video cannot be trained"),
    Refuse("kto_tag", OTHER_LOSS),
)
_TAGS: Table = (
    common.detected("role_tag", ("role", "from")),
    common.detected("content_tag", ("content", "value")),
    *(common.detected(f"{role}_tag", common.ROLES[role]) for role in ("system", "user", "assistant")),
    common.detected("observation_tag", common.ROLES["tool"]),
    common.detected("function_tag", ("function_call", "tool_call")),
)
_DATASET: Table = (
    Derive(
        "file_name hf_hub_url ms_hub_url om_hub_url folder subset split",
        "`uri`, `subset` and `split`, of `dataset` or its `mix`. Only the Hugging Face hub is read",
        _location,
    ),
    Derive("formatting ranking columns", "`columns`, unless they are detected", _columns, [("columns.", _COLUMNS)]),
    Nested("tags", _TAGS),
    Refuse("num_samples", "rows are not drawn at random; see maxRows and repeat"),
    Refuse("script_url cloud_file_name", "name the files themselves"),
)

TABLE: Table = (
    Derive("model_name_or_path", "`model.uri`", lambda recipe: common.carry_model(recipe, "model_name_or_path")),
    Carry("model_revision", "model.revision", str),
    Derive("output_dir", "`output.uri`", lambda recipe: common.carry_output(recipe, "trainer_output")),
    Derive(
        f"stage {_PAIR_KEYS}",
        "`training.objective` and `training.preference`, for the stages `pt`, `sft`, `dpo` and `rm`",
        _objective,
    ),
    Derive(
        "dataset dataset_dir eval_dataset val_size",
        f"`dataset`, with `evalUri` or `evalFraction`. The keys that begin with `NAME.` are those of `{_INDEX}`",
        _datasets,
        [("NAME.", _DATASET)],
    ),
    Carry("max_samples", "dataset.maxRows", int),
    Derive(
        "template default_system train_on_prompt mask_history",
        "`model.chatTemplate`, `dataset.system` and `dataset.trainOn`",
        _template,
    ),
    Derive(
        "image_max_pixels", f"`model.maxImagePixels`, by default {_IMAGE_PIXELS:,} if a dataset has images", _images
    ),
    Derive(
        "add_tokens add_special_tokens resize_vocab",
        "`model.specialTokens`. With LoRA and no `additional_target`, `lora.trainModules` gets the embedding and head",
        _tokens,
    ),
    Derive(
        f"finetuning_type quantization_bit {_LORA_KEYS}",
        "`lora` and `model.quantization`. The default is LoRA of rank 8, with an alpha of twice the rank",
        _lora,
    ),
    Derive(
        "cutoff_len per_device_train_batch_size gradient_accumulation_steps packing neat_packing ray_num_workers "
        + _SPLITTING,
        f"`training.maxLength`, by default {_LENGTH:,}, and `training.batchSize`, by default 8 for each GPU, or with "
        "packing `training.tokensPerStep`",
        _batch,
    ),
    Carry("learning_rate", "training.learningRate", float, 5e-5),
    Carry("lr_scheduler_type", "training.schedule", str, "linear", common.SCHEDULES),
    Derive(
        "num_train_epochs max_steps warmup_steps warmup_ratio",
        "`epochs`, `maxSteps`, `warmupSteps` and `warmupRatio` of `training`. The default is 3 epochs with no warm-up",
        _schedule,
    ),
    Carry("disable_shuffling", "training.shuffle", bool, values={True: False, False: True}),
    Derive("save_steps eval_steps early_stopping_steps load_best_model_at_end", common.INTERVAL_FIELDS, _intervals),
    Derive("report_to", "`monitoring.trackers`", _trackers),
    *common.TRAINER,
    Skip("optim", "is AdamW, whose state is kept in fp32 here", common.ADAMW, OTHER_OPTIMIZER),
    Skip("do_train", "a job always trains", "true", "the recipe does not train"),
    Skip("do_eval eval_on_start eval_on_each_dataset", "held-out rows are always evaluated"),
    Skip("overwrite_output_dir", "an output is resumed and never overwritten"),
    Skip("video_max_pixels video_min_pixels video_fps video_maxlen", "only affects videos, which are refused"),
    Skip("double_quantization", common.DOUBLE_QUANTIZATION),
    Skip(
        "flash_attn disable_gradient_checkpointing use_reentrant_gc upcast_layernorm upcast_lmhead_output "
        "per_device_eval_batch_size fsdp_transformer_layer_cls_to_wrap expert_model_parallel_size "
        "sequence_parallel use_distributed_optimizer overlap_param_gather overlap_grad_reduce recompute_granularity "
        "moe_token_dispatcher_type",
        PLANNED,
    ),
    Options("ray_init_kwargs", PLANNED, "address|num_[cg]pus|runtime_env|pip|working_dir"),
    Skip("pure_bf16", "only saves memory; trained weights are kept in fp32 here"),
    Skip("enable_liger_kernel use_unsloth use_unsloth_gc use_v1_kernels", SAVES_MEMORY),
    Skip("bias_activation_fusion apply_rope_fusion moe_grouped_gemm", SAVES_MEMORY),
    Skip(
        "preprocessing_num_workers preprocessing_batch_size overwrite_cache cache_dir use_fast_tokenizer hf_hub_token",
        LOADING,
    ),
    Skip(
        "plot_loss run_name logging_dir logging_strategy log_level compute_accuracy print_param_status "
        "include_num_input_tokens_seen include_effective_tokens_per_second use_swanlab swanlab_project "
        "swanlab_run_name swanlab_workspace swanlab_mode swanlab_api_key",
        LOGGING,
    ),
    Refuse("quantization_method", "there is no such quantization", off="bnb|bitsandbytes"),
    Refuse("quantization_type", "there is no such quantization", off="nf4"),
    Refuse("freeze_vision_tower freeze_multi_modal_projector", common.FROZEN_TOWER, off="true"),
    Refuse("freeze_language_model", common.FROZEN_TOWER),
    Refuse("freeze_trainable_layers freeze_trainable_modules freeze_extra_modules", "write training.freeze yourself"),
    Refuse("adapter_name_or_path create_new_adapter", "to continue an adapter, set model.uri to it"),
    Refuse("use_dora pissa_init pissa_iter pissa_convert oft_block_size oft_target", OTHER_ADAPTER),
    Refuse("use_galore use_apollo use_badam use_adam_mini use_muon", OTHER_OPTIMIZER),
    Refuse("use_dft_loss use_asft_loss use_eaft_loss ref_model reward_model ld_alpha", OTHER_LOSS),
    Refuse(
        "pref_ftx pref_bco_weight dpo_label_smoothing label_smoothing_factor moe_aux_loss_coef",
        OTHER_LOSS,
        off=r"0(\.0)?",
    ),
    Refuse(
        "use_llama_pro mixture_of_depths shift_attn train_from_scratch rope_scaling",
        "the model is loaded as its files describe it; see model.configOverrides",
        off="false|none",
    ),
    Refuse("use_kt kt_config kt_cpu_activation use_megatron_bridge", "this backend adapts other layers than PEFT does"),
    Refuse("mix_strategy interleave_probs", "datasets are concatenated; see repeat", off="concat"),
    Refuse("tokenized_path", "name the rows themselves"),
    Refuse("enable_thinking", "reasoning in the rows is trained; remove it from them", off="true"),
    Refuse("preserve_thinking tool_format", "the chat template decides"),
    Refuse("push_to_hub", "name the repository in output.publish, as hf://owner/name"),
    Refuse("do_predict predict_with_generate export_dir infer_backend", "see finetune evaluate, export and chat"),
)
