"""A base model learns to stop under LoRA, whose head is frozen."""

import pytest
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from support.data import jsonl
from support.runs import TinyJob
from support.tokenizers import CHATML, save_tiny_tokenizer


@pytest.mark.slow
@pytest.mark.parametrize(("template", "end"), [(None, "<|endoftext|>"), (CHATML, "<|im_end|>")], ids=["none", "chatml"])
def test_with_no_template_or_with_chat_tokens_that_it_cannot_tell_apart(tmp_path, template, end):
    settings = {"eos_token_id": 0, "pad_token_id": None, "tie_word_embeddings": False}
    job = TinyJob.create(tmp_path, model_settings=settings, lora={}, training={"maxSteps": 40, "learningRate": 1e-2})
    save_tiny_tokenizer(job.base, chat_template=template, eos_token="<|endoftext|>")
    weights = load_file(job.base / "model.safetensors")
    weights["lm_head.weight"][2:5] = weights["lm_head.weight"][1]
    save_file({name: tensor.clone() for name, tensor in weights.items()}, job.base / "model.safetensors")
    (tmp_path / "rows.jsonl").write_text(jsonl([{"prompt": "Ready?", "completion": "yes"}]))
    job.train()

    folder = str(job.output / "model")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoPeftModelForCausalLM.from_pretrained(folder)
    chat = [{"role": "user", "content": "Ready?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    answer = model.generate(**prompt, eos_token_id=stops, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == f"yes{end}"
