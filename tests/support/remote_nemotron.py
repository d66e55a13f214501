"""A small model with the habits of NemotronH's old remote code. Tests copy this file into a model folder.

It declares no flash support, picks attention from a dict of its own, tells its mixers nothing about documents, and
keeps its experts as separate modules.
"""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class RemoteConfig(PreTrainedConfig):
    model_type = "remote_nemotron"

    def __init__(self, vocab_size=512, hidden_size=16, num_hidden_layers=2, **kwargs):
        self.vocab_size, self.hidden_size, self.num_hidden_layers = vocab_size, hidden_size, num_hidden_layers
        super().__init__(**kwargs)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, hidden):
        return nn.functional.scaled_dot_product_attention(*self.qkv(hidden).chunk(3, dim=-1), is_causal=True)


class NemotronHBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.mixer = {"eager": Attention, "flash_attention_2": Attention}[config._attn_implementation](
            config.hidden_size
        )
        self.experts = nn.ModuleList(nn.Linear(config.hidden_size, config.hidden_size) for _ in range(3))

    def forward(self, hidden, tokens):
        hidden = hidden + self.mixer(hidden)
        for index in (tokens % 3).unique():
            hidden = torch.where((tokens % 3 == index)[..., None], hidden + self.experts[index](hidden), hidden)
        return hidden


class NemotronHPreTrainedModel(PreTrainedModel):
    config_class = RemoteConfig


class NemotronHForCausalLM(NemotronHPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(NemotronHBlock(config) for _ in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, **kwargs):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden, input_ids)
        return CausalLMOutput(logits=self.lm_head(hidden))
