"""Chat templates in the styles of well-known families, each with the habit that makes its masks hard."""

from support.tokenizers import CHATML


def style(template, end, *tokens, **settings):
    return {"chat_template": template, "eos_token": end, "extra_tokens": (end, *tokens), **settings}


STYLES = {
    "chatml": style(CHATML, "<|im_end|>"),
    # The template writes BOS, and so would the tokenizer.
    "llama3": style(
        "{{ bos_token }}{% for m in messages %}"
        "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim + '<|eot_id|>' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}",
        "<|eot_id|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        adds_bos=True,
    ),
    # No generation prompt, strict turns, and a system prompt that is written only while the user has the last word.
    "mistral": style(
        "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}{{ bos_token }}"
        "{% for m in turns %}"
        "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
        "{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
        "{{ m.content }} [/INST]{% else %}{{ ' ' + m.content + eos_token }}{% endif %}"
        "{% endfor %}",
        "</s>",
        adds_bos=True,
    ),
    # No system role, another name for the assistant, and an end of turn that is not eos_token.
    "gemma": style(
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{{ '<start_of_turn>' + m.role | replace('assistant', 'model') + '\\n' + m.content + '<end_of_turn>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}",
        "<eos>",
        "<start_of_turn>",
        "<end_of_turn>",
        adds_bos=True,
    ),
    # Only the last turn keeps its reasoning.
    "reasoning": style(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
        "<|im_end|>",
    ),
    # Reasoning is cut from every turn, although the prompt opens it.
    "distilled": style(
        "{% for m in messages %}{% if m.role == 'user' %}<User>{{ m.content }}{% else %}"
        "<Assistant>{{ m.content.split('</think>')[-1] }}<End>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<Assistant><think>{% endif %}",
        "<End>",
        "<User>",
        "<Assistant>",
    ),
    # Arguments must be an object, and a call has an end token of its own.
    "tools": style(
        "{% if tools %}<tools>{{ tools | map(attribute='function.name') | join(',') }}</tools>{% endif %}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
        "{{ '<|call|>' if m.tool_calls else '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
        "<|im_end|>",
        "<|call|>",
    ),
    # Arguments must be a string, and calls are written only when content is null.
    "string-tools": style(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.content is none %}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
        "<|im_end|>",
    ),
    # The whole text is closed with a second token.
    "phi": style(
        "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}{% endfor %}"
        "{{ '<|assistant|>\\n' if add_generation_prompt else eos_token }}",
        "<|endoftext|>",
        "<|user|>",
        "<|assistant|>",
        "<|end|>",
    ),
    # No end token: the model stops by opening the next turn.
    "glm": style(
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}",
        "<|endoftext|>",
        "<|user|>",
        "<|assistant|>",
    ),
    # Generation tags that leave out the end token, as many do.
    "tagged": style(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
        "<|im_end|>",
    ),
    # Plain words, with a prompt whose last space joins the answer's first token.
    "plain": style(
        "{% for m in messages %}{{ m.role + ': ' + m.content + (eos_token if m.role == 'assistant' else '\\n') }}"
        "{% endfor %}{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}",
        "</s>",
    ),
}
