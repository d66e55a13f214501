"""Runs a module on one document at a time, for modules that would otherwise mix the documents of a pack."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten
from torch.utils.checkpoint import checkpoint

from finetune_trainer.attention.function import MaskPattern, current_attention_context
from finetune_trainer.attention.gathering import gather_tokens
from finetune_trainer.packing.packs import Pack

DocumentRunner = Callable[[Callable[..., Any], tuple[int, ...], tuple[Any, ...], dict[str, Any]], Any]
"""A function that takes a forward, the documents' lengths, and arguments that hold the concatenated documents."""
Divider = Callable[[nn.Module, Pack, DocumentRunner], AbstractContextManager[None]]
"""A context in which a module takes only this rank's tokens of a pack, and exchanges what it needs by itself."""


def one_by_one(
    forward: Callable[..., Any], lengths: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    pieces = [
        leaf.split(lengths, dim=1) if _is_per_token(leaf, sum(lengths)) else [leaf] * len(lengths) for leaf in leaves
    ]
    calls = (tree_unflatten(document, structure) for document in zip(*pieces, strict=True))
    outputs = [forward(*own_args, **own_kwargs) for own_args, own_kwargs in calls]

    def join(*parts: Any) -> Any:
        if all(_is_per_token(part, length) for part, length in zip(parts, lengths, strict=True)):
            return torch.cat(parts, dim=1)
        return None  # This output is not per token, such as a final state, and training does not use it.

    return tree_map(join, *outputs)


def run_per_document(module: nn.Module, run: DocumentRunner = one_by_one, divide: Divider | None = None) -> None:
    forward = module.forward

    def isolated(*args: Any, **kwargs: Any) -> Any:
        current = current_attention_context()
        args, kwargs = tree_map(lambda leaf: None if isinstance(leaf, MaskPattern) else leaf, (args, kwargs))
        if current is None:
            return forward(*args, **kwargs)
        pack = current.pack
        if pack.segments.key_indices is None:
            return run(forward, pack.document_lengths, args, kwargs)
        if divide is not None:
            with divide(module, pack, run):
                return forward(*args, **kwargs)
        on_whole_documents = partial(_on_whole_documents, run, forward, pack, args, kwargs)
        # Every rank runs each whole document, so saving the activations would undo context parallelism's memory saving.
        if current.checkpointed:
            return on_whole_documents()
        return checkpoint(on_whole_documents, use_reentrant=False)

    module.forward = torch.compiler.disable(isolated)  # Otherwise every new set of lengths would compile again.


def _on_whole_documents(
    run: DocumentRunner, forward: Callable[..., Any], pack: Pack, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    def collect(leaf: Any) -> Any:
        if not _is_per_token(leaf, len(pack.tokens)):
            return leaf
        return gather_tokens(leaf.squeeze(0), pack.pack_indices, pack.segments.group)[None]

    def keep_own(leaf: Any) -> Any:
        return leaf.index_select(1, pack.source_indices) if _is_per_token(leaf, len(pack.pack_indices)) else leaf

    return tree_map(keep_own, run(forward, pack.document_lengths, *tree_map(collect, (args, kwargs))))


def _is_per_token(leaf: Any, tokens: int) -> bool:
    """Returns whether an argument or result is a tensor whose shape starts with [1, tokens]."""
    return isinstance(leaf, torch.Tensor) and leaf.shape[:2] == (1, tokens)
