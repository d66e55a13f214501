"""Prints a model's answer to a question without and with a LoRA adapter, using stock transformers and PEFT alone."""

import argparse

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, logging


def answer(model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase, question: str) -> str:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**prompt, max_new_tokens=60, do_sample=False)
    return " ".join(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "adapter", "question"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(arguments.adapter)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    print(f"\nQuestion: {arguments.question}\n\nBefore:   {answer(model, tokenizer, arguments.question)}\n")
    tuned = PeftModel.from_pretrained(model, arguments.adapter)
    print(f"After:    {answer(tuned, tokenizer, arguments.question)}\n")


if __name__ == "__main__":
    main()
