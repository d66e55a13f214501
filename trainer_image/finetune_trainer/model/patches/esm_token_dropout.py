"""ESM rescales its embeddings by the fraction of mask tokens in its input, so packed sequences affect each other.

The embedding runs one document at a time instead.
"""

from torch import nn

from finetune_trainer.model.patches.per_document import run_per_document

NAME = "esm-token-dropout-per-document"


def apply(model: nn.Module) -> bool:
    embeddings = [module for module in model.modules() if getattr(module, "token_dropout", False)]
    for module in embeddings:
        run_per_document(module)
    return bool(embeddings)
