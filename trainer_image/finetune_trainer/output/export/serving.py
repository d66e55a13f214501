"""Explains what keeps a server from loading an adapter as it is. The limits are those of vLLM's loader."""

from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.output.checkpoints.catalog import Checkpoint
from finetune_trainer.output.export.companions import Companions

VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that --max-lora-rank takes."""


def serving_note(
    spec: FineTuneJobSpec, prepared: Prepared, companions: Companions, *, changes_towers: bool = False
) -> str | None:
    if spec.lora is None:
        return None
    limits = []
    if companions.config_patch:
        limits.append("This adapter was trained with config overrides, which a server does not read from its folder.")
    if spec.training.scores_sequences:
        limits.append("This adapter has a head of its own, whose labels and pad token are not in its base's config.")
    if spec.lora.train_modules:
        limits.append("vLLM cannot load this adapter, because it holds whole modules.")
    rank = max(spec.lora.rank, len(prepared.new_token_ids))
    if prepared.vocabulary_size:
        change = "enlarges" if prepared.vocabulary_size > prepared.facts.model.vocabulary_size else "shrinks"
        limits.append(f"vLLM cannot load this adapter, because it {change} the vocabulary.")
    elif prepared.new_token_ids and prepared.facts.model.tied_embeddings:
        limits.append("vLLM cannot load this adapter, because it changes rows of a tied embedding matrix.")
    elif rank > VLLM_LORA_RANKS[-1]:
        limits.append(f"vLLM cannot load this adapter, because its rank is above {VLLM_LORA_RANKS[-1]}.")
    elif prepared.new_token_ids:
        max_rank = min(own for own in VLLM_LORA_RANKS if own >= rank)
        limits.append(
            "This adapter changes embedding rows, which vLLM supports only for some models, "
            f"with --enable-lora-embedding-modules and --max-lora-rank {max_rank}."
        )
    if changes_towers:
        limits.append(
            "This adapter changes a tower, which vLLM supports only for some models, "
            "with --enable-tower-connector-lora."
        )
    if Checkpoint.named(prepared.base_uri.rstrip("/").rpartition("/")[2]):
        limits.append("The adapter's base is a checkpoint, which no server loads.")
    if quantization := spec.model.quantization:
        base = f"the base in {quantization.upper()}"
        limits.append(f"This adapter was trained on {base}, and answers a little differently on any other.")
    if quantization == "int8":
        limits.append("bitsandbytes' 8-bit layers also round the activations, which training did not.")
    changed = []
    if companions.changes_tokenizer and not spec.training.scores_sequences:
        changed.append("tokenizer and chat template" if companions.special_tokens else "chat template")
    if companions.changes_processor:
        changed.append("image processor")
    if companions.changes_stop_tokens:
        changed.append("stop tokens")
    if changed:
        limits.append(f"A server uses the base's {' and its '.join(changed)}, not the adapter's.")
    if not limits:
        return None
    advice = "Set output.merged to true, and serve merged/."
    if spec.output.merged:
        advice = "Serve merged/, which output.merged writes."
    return " ".join([*limits[:2], advice])  # The status has room for two reasons, and any one justifies the advice.
