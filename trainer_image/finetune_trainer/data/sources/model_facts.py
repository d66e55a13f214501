"""Reads a model's size and shape from its config and the headers of its weight files. It needs no torch."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.facts import NF4_BLOCK, ModelFacts
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.sources import model_files
from finetune_trainer.data.sources.config_overrides import Settings, stored_patch
from finetune_trainer.data.sources.hub import Repository, Snapshot
from finetune_trainer.data.sources.model import fall_back_to_cache, hub_repository, peek_model
from finetune_trainer.data.sources.model_blocks import ModelBlocks, Shapes, active_width
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import BLOCK
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_parts import is_unused
from finetune_trainer.data.sources.quantized_files import estimated_shapes, find_scheme, never_quantized

HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output|head|lm_head\.decoder|predictions\.decoder)\.weight$")
EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?)\.weight$")
_OTHER_TABLES = re.compile(r"(position|type|patch)\w*\.weight$")
_PER_LAYER_TABLE = "embed_tokens_per_layer.weight"
_SAMPLE_BYTES = 2**16


def read_model_facts(spec: ModelSpec, claims: Mapping[str, str], inherited: Settings | None = None) -> ModelFacts:
    """Reads the model's facts. It downloads no weights unless they are pickles, which have no header."""
    repository = hub_repository(spec)
    if repository is None:
        with named_storage_errors(model_files.MODEL_FIELD):
            return facts_of(peek_model(spec, claims), spec.config_overrides, inherited)
    try:
        return _facts_from_hub(repository, spec, inherited)
    except JobError as error:
        cached = fall_back_to_cache(error, repository, spec.revision, spec.trust_remote_code)
        return facts_of(cached, spec.config_overrides, inherited)


def facts_of(model: ModelFolder, overrides: Settings | None = None, inherited: Settings | None = None) -> ModelFacts:
    """`inherited` is the config patch of an adapter other than the folder's own."""
    model_files.require_config(model.files)
    shapes = shapes_of(model)
    config = ModelConfig(model.path, overrides, inherited or stored_patch(model.adapter_path))
    facts = _facts(config, shapes, model.commit, model.trust_code)
    has_two_tables = facts.tied_embeddings and not model_files.has_pickles(model.files) and _tables_differ(model)
    return with_own_head(facts) if has_two_tables else facts


def read_shapes(spec: ModelSpec, claims: Mapping[str, str]) -> Shapes:
    """Reads the shape of each stored tensor, from the same places as `read_model_facts`."""
    repository = hub_repository(spec)
    if repository is None:
        return shapes_of(peek_model(spec, claims))
    try:
        return _shapes_on_hub(repository.snapshot(spec.revision))
    except JobError as error:
        return shapes_of(fall_back_to_cache(error, repository, spec.revision, spec.trust_remote_code))


def shapes_of(model: ModelFolder) -> Shapes:
    if model_files.has_pickles(model.files):
        folder = model.local(weights=True)
        return _pickled_shapes([folder / name for name in model.weight_files])
    return {name: tensor.shape for name, tensor in model.tensors.items()}


def with_own_head(facts: ModelFacts) -> ModelFacts:
    head = facts.vocabulary_size * facts.hidden_size if facts.tied_embeddings else 0
    return facts.model_copy(update={"tied_embeddings": False, "parameters": facts.parameters + head})


def is_token_table(name: str) -> bool:
    """Whether a tensor is the language model's embedding or its head."""
    is_part = BLOCK.match(name) or is_unused(name, multimodal=True) or _OTHER_TABLES.search(name)
    return not is_part and bool(EMBEDDING.search(name) or HEAD.search(name))


def _tables_differ(model: ModelFolder) -> bool:
    """Returns whether the stored embedding and head differ, in which case transformers does not tie them.

    It compares only their first bytes, which nearly always show a difference.
    """
    tables = [tensor for name, tensor in model.tensors.items() if is_token_table(name)]
    if len(tables) != 2 or (tables[0].shape, tables[0].dtype) != (tables[1].shape, tables[1].dtype):
        return False
    starts = {model_files.read_range(own.file, own.start, min(own.end, own.start + _SAMPLE_BYTES)) for own in tables}
    return len(starts) > 1


def with_adapter(facts: ModelFacts, rank: int | None, has_experts: bool) -> ModelFacts:
    return facts.model_copy(update={"adapter_rank": rank, "adapter_has_experts": has_experts or None})


def _facts_from_hub(repository: Repository, spec: ModelSpec, inherited: Settings | None) -> ModelFacts:
    snapshot = repository.snapshot(spec.revision)
    model_files.require_config(snapshot.files)
    config = ModelConfig(UPath(*snapshot.download([model_files.CONFIG])).parent, spec.config_overrides, inherited)
    return _facts(config, _shapes_on_hub(snapshot), snapshot.commit, spec.trust_remote_code)


def _shapes_on_hub(snapshot: Snapshot) -> Shapes:
    names = model_files.weight_files(snapshot.files, lambda name: UPath(*snapshot.download([name])))
    has_pickles = model_files.has_pickles(snapshot.files)
    return _pickled_shapes(snapshot.download(names)) if has_pickles else snapshot.tensor_shapes(names)


def _pickled_shapes(files: list[Path]) -> Shapes:
    from finetune_trainer.data.sources.pickles import pickled_shapes  # Only pickles need torch.

    return pickled_shapes(files)


def _facts(config: ModelConfig, shapes: Shapes, commit: str | None, trust_code: bool) -> ModelFacts:
    if not shapes:
        raise model_files.unsupported("its weight files hold no tensors")
    stated_hidden = config.number("hidden_size", "n_embd", "d_model", "n_embed", "dim")
    kept: list[str] = []
    if scheme := find_scheme(config):
        kept = never_quantized(scheme, shapes)
        shapes = estimated_shapes(scheme, shapes, stated_hidden)
    used = (name for name in shapes if not is_unused(name, multimodal=config.is_multimodal))
    matrices = {name: shapes[name] for name in used if len(shapes[name]) == 2}
    embeddings = [shape for name, shape in matrices.items() if EMBEDDING.search(name)] or matrices.values()
    rows, width = max(embeddings, default=[1, 1])
    vocabulary = config.vocabulary_size or rows
    head = sum(math.prod(shape) for name, shape in matrices.items() if HEAD.search(name) and not BLOCK.match(name))
    tied = bool(config.values.get("tie_word_embeddings", not head))
    parameters = sum(map(math.prod, shapes.values()))
    if tied and len(matrices) > 1:
        parameters -= head
    hidden = stated_hidden or width
    heads = config.number("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads") or 0
    shared_heads = 1 if config.any_set("multi_query") and not config.any_set("new_decoder_architecture") else None
    key_value_heads = shared_heads or config.number("num_key_value_heads", "num_kv_heads") or heads
    head_size = _head_size(config) or (hidden // heads if heads else 0)
    remote_code = trust_code and config.any_set("auto_map")
    blocks = ModelBlocks(shapes, multimodal=config.is_multimodal)
    quantizable = ModelBlocks({name: shapes[name] for name in shapes.keys() - kept}, multimodal=config.is_multimodal)
    in_nf4 = quantizable.quantizable_parameters(NF4_BLOCK)
    return ModelFacts(
        model_type=str(config.outer.get("model_type", "unknown"))[:128],
        commit=commit,
        parameters=max(1, parameters),
        unused_parameters=blocks.unused_parameters or None,
        largest_block_parameters=blocks.largest_parameters(),
        lora_width=blocks.lora_width(remote_code=remote_code),
        nf4_parameters=in_nf4,
        int8_only_parameters=quantizable.quantizable_parameters() - in_nf4 or None,
        layers=config.number("num_hidden_layers", "n_layer", "n_layers", "num_layers") or len(blocks.blocks) or 1,
        hidden_size=hidden,
        intermediate_size=active_width(config, hidden),
        attention_heads=heads,
        key_value_heads=key_value_heads,
        head_size=head_size,
        vocabulary_size=vocabulary,
        per_layer_width=next((shape[1] for name, shape in matrices.items() if name.endswith(_PER_LAYER_TABLE)), None),
        tied_embeddings=tied,
        context_length=config.context_length,
        attention_dropout=config.any_set("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob"),
        softcap=config.any_set("attn_logit_softcapping"),
        sinks=any(name.endswith(".sinks") for name in shapes),
        sliding_window=_has_sliding_window(config) or None,
        remote_code=remote_code,
        sublayers=blocks.sublayers(config, hidden, heads, key_value_heads, head_size),
    )


def _has_sliding_window(config: ModelConfig) -> bool:
    """Qwen's configs state the size of a window that no layer uses, so the size alone does not tell."""
    if layer_types := config.values.get("layer_types"):
        return "sliding_attention" in layer_types
    return config.any_set("sliding_window") and config.values.get("use_sliding_window") is not False


def _head_size(config: ModelConfig) -> int | None:
    latent = (config.number("qk_nope_head_dim") or 0) + (config.number("qk_rope_head_dim") or 0)
    return latent or config.number("head_dim", "attention_head_dim", "kv_channels")
