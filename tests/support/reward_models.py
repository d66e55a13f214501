"""Tiny reward models that stock transformers and PEFT have made, and their scores."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support.models import tiny_model
from support.tokenizers import save_tiny_tokenizer

TEMPLATE = "{% for message in messages %}{{ '<s>' + message.role + ': ' + message.content + '<|im_end|>' }}{% endfor %}"
OWN_TOKENIZER = {"chat_template": TEMPLATE, "extra_tokens": ["<shifts every id>"], "adds_bos": True}


def save_reward_model(folder, family="llama", tokenizer=OWN_TOKENIZER, **config):
    torch.manual_seed(1)
    model = AutoModelForSequenceClassification.from_config(
        tiny_model(family, **{"num_labels": 1} | config).config, attn_implementation="eager"
    )
    model.save_pretrained(save_tiny_tokenizer(folder, **tokenizer))
    return model.eval()


def save_reward_adapter(folder, base, task_type="SEQ_CLS"):
    """`base` is the folder of a language model. Without the task type, PEFT does not save the head."""
    torch.manual_seed(1)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    settings = LoraConfig(task_type=task_type, r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(model, settings)
    adapted.save_pretrained(save_tiny_tokenizer(folder, **OWN_TOKENIZER))
    return adapted.eval()


@torch.no_grad()
def stock_score(model, folder, prompt, answer):
    """Scores one chat as TRL's GRPOTrainer does. A prompt of text is the user's turn."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": answer}], tokenize=False)
    return model(**tokenizer(text, return_tensors="pt", add_special_tokens=False)).logits[0, 0].item()
