"""Token rows on a base that ties its head without saying so in its outermost config."""

import torch
from peft import PeftModel, get_peft_model
from upath import UPath

from finetune_api.spec.training import LoraSpec
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.transforms.lora import lora_config
from finetune_trainer.output.export.adapter import write_adapter
from finetune_trainer.output.export.folder import ExportFiles
from support.architectures import load_stock, load_text_path, save_tiny_checkpoint
from support.exports import TOKENS, logits_of


def test_peft_gives_the_trained_model_before_and_after_its_merge(tmp_path):
    save_tiny_checkpoint("kosmos-2.5", tmp_path / "base")
    architecture = find_architecture(tmp_path / "base", CAUSAL_LM, trust_remote_code=False)
    model = load_text_path(tmp_path / "base")
    trained = get_peft_model(model, lora_config(model, LoraSpec(), TOKENS.unique().tolist(), causal=True))
    model.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data *= 1.5
    write_adapter(ExportFiles(UPath(tmp_path / "adapter")), trained, architecture, "base", None, None)

    adapted = PeftModel.from_pretrained(load_stock(tmp_path / "base"), tmp_path / "adapter")
    torch.testing.assert_close(logits_of(adapted.get_base_model()), logits_of(model))
    torch.testing.assert_close(logits_of(adapted.merge_and_unload()), logits_of(model))
