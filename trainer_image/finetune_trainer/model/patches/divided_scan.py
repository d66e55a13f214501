"""Divides Mamba-2 and gated delta-rule layers among context-parallel ranks, by heads.

Only the convolution and the scan mix tokens, and neither mixes heads. So the layer's own forward runs on this rank's
tokens, with its projections, adapters and norm, and only those two calls are replaced. The convolution is put off until
the scan, because the layer only reshapes between them. One exchange then serves both, and the stock functions compute
them on whole documents for this rank's heads.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from finetune_trainer.model.overrides import overridden
from finetune_trainer.model.patches.head_exchange import HeadExchange
from finetune_trainer.model.patches.per_document import DocumentRunner
from finetune_trainer.packing.packs import Pack

_CONVOLUTION = "causal_conv1d_fn"
_MAMBA_SCAN = "mamba2_chunk_scan"
_MAMBA_LAYER = "mamba2_split_conv1d_scan_combined"
_DELTA_RULE = "torch_chunk_gated_delta_rule"


def is_divisible(mixer: nn.Module) -> bool:
    source = sys.modules[type(mixer).__module__]
    is_known = hasattr(source, _MAMBA_SCAN) or hasattr(source, _DELTA_RULE)
    # Remote code may have a copy of a scan, but calls its kernels in its own way.
    return is_known and source.__name__.startswith("transformers.")


@contextmanager
def divided(mixer: nn.Module, pack: Pack, run: DocumentRunner) -> Iterator[None]:
    """Makes the mixer's forward take this rank's tokens of the pack during the block."""
    source = sys.modules[type(mixer).__module__]
    is_mamba = hasattr(source, _MAMBA_SCAN)
    name = _MAMBA_SCAN if is_mamba else _DELTA_RULE
    scan = _DividedScan(pack, run, getattr(source, _CONVOLUTION), getattr(source, name))
    with ExitStack() as stack:
        stack.enter_context(overridden(source, _CONVOLUTION, scan.defer_convolution))
        stack.enter_context(overridden(source, name, scan.mamba if is_mamba else scan.delta_rule))
        if is_mamba and mixer.training:
            # mamba-ssm's kernel for the whole layer includes the norm, which can span the heads of several ranks.
            stack.enter_context(overridden(source, _MAMBA_LAYER, lambda *_, **__: None))
        yield


class _DividedScan:
    """The replacements for one call of a layer. They take the arguments of the stock functions."""

    def __init__(self, pack: Pack, run: DocumentRunner, convolve: Callable[..., Any], scan: Callable[..., Any]) -> None:
        self._pack, self._run, self._convolve, self._scan = pack, run, convolve, scan

    def defer_convolution(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str, **_: Any
    ) -> torch.Tensor:
        self._weight, self._bias, self._activation = weight, bias, activation
        return inputs

    def mamba(
        self, x: torch.Tensor, dt: torch.Tensor, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        exchange = HeadExchange(self._pack, heads=x.size(2), groups=b.size(2))
        a, d, bias = (exchange.own_weights([own[None]])[0] for own in (a, options["D"], options["dt_bias"]))

        def scan(convolved: Sequence[torch.Tensor], dt: torch.Tensor, seq_idx: Any = None, **_: Any) -> Any:
            x, b, c = convolved
            return self._scan(x, dt, a, b, c, **options | {"D": d, "dt_bias": bias, "seq_idx": seq_idx})

        return self._on_own_heads(exchange, (x, b, c), (dt,), scan)

    def delta_rule(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, g: torch.Tensor, beta: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor, None]:
        def scan(convolved: Sequence[torch.Tensor], gates: torch.Tensor, cu_seq_lens_q: Any = None, **_: Any) -> Any:
            own_g, own_beta = gates.chunk(2, dim=-1)  # They were sent together, in the higher of their precisions.
            own = {"g": own_g, "beta": own_beta.to(beta.dtype), "cu_seqlens": cu_seq_lens_q}
            return self._scan(*convolved, **options | own)[0]

        exchange = HeadExchange(self._pack, heads=v.size(2), groups=k.size(2))
        return self._on_own_heads(exchange, (q, k, v), (g, beta), scan), None

    def _on_own_heads(
        self,
        exchange: HeadExchange,
        to_convolve: Sequence[torch.Tensor],
        gates: Sequence[torch.Tensor],
        scan: Callable[..., torch.Tensor],
    ) -> torch.Tensor:
        """`to_convolve` is in the order of the convolution's channels, each as [1, tokens, heads or groups, size]."""
        parts = [part.squeeze(0) for part in to_convolve]
        own_widths = [exchange.own_count(part) * part.size(2) for part in parts]

        def own_channels(weight: torch.Tensor) -> torch.Tensor:
            pieces = weight.split([part.size(1) * part.size(2) for part in parts], dim=1)
            return exchange.own_weights(
                [piece.unflatten(1, part.shape[1:]) for piece, part in zip(pieces, parts, strict=True)]
            )

        weight = own_channels(self._weight.T).T.contiguous()
        bias = None if self._bias is None else own_channels(self._bias[None])[0]

        def mix(inputs: torch.Tensor, own_gates: torch.Tensor, **boundaries: torch.Tensor) -> torch.Tensor:
            convolved = self._convolve(inputs.mT, weight, bias, activation=self._activation, **boundaries).mT
            pieces = zip(convolved.split(own_widths, dim=-1), parts, strict=True)
            return scan([piece.unflatten(-1, (-1, part.size(2))) for piece, part in pieces], own_gates, **boundaries)

        # The gates are sent apart, because causal-conv1d needs a row stride that is a multiple of 8.
        inputs = exchange.to_heads(parts), exchange.to_heads([gate.squeeze(0) for gate in gates])
        return exchange.to_tokens(self._run(mix, self._pack.document_lengths, inputs, {}))
