"""A tiny chat tokenizer that needs no download."""

import json
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "<mask>")
WORDS = ("user", "assistant", "system", "Ġthe", "Ġis", "Ġand", "Ġof", "Ġto", "Ġyes", "Ġno", "What", "ĊĊ")
TOKENS = 297
"""The size of the tiny tokenizer without extra tokens."""


def save_tiny_tokenizer(
    directory, *, chat_template=CHATML, eos_token="<|im_end|>", adds_bos=False, extra_tokens=(), **settings
):
    """Bytes and a few words, in fewer than 512 ids. <|endoftext|> is 0, <|im_start|> is 1 and <|im_end|> is 2."""
    special = [*SPECIAL_TOKENS, *(token for token in extra_tokens if token not in SPECIAL_TOKENS)]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in WORDS for end in range(1, len(word))))
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(left + right for left, right in merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])

    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {
        "tokenizer_class": "TokenizersBackend",
        "bos_token": "<s>",
        "eos_token": eos_token,
        "pad_token": eos_token,
        "mask_token": "<mask>",
        "chat_template": chat_template,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return directory


def save_sentencepiece_tokenizer(directory):
    """As Llama 2 and its kin are published: a model that SentencePiece itself has trained, and no tokenizer.json."""
    sentences = [f"the {animal} sat on the {thing}" for animal in ("cat", "dog", "hen") for thing in ("mat", "log")]
    with (directory / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **tokens}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
