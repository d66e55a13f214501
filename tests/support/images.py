"""Tiny models that see images, each with its own processor, and what stock makes of a chat with them."""

import json
import sys
from itertools import product
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer, ProcessorMixin
from transformers.models.pixtral import image_processing_pil_pixtral

from finetune_trainer.base.comparison import randomize
from support.tokenizers import SPECIAL_TOKENS, save_tiny_tokenizer

_TEXT = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 3, "eos_token_id": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_FIRST_ID = len(SPECIAL_TOKENS)


def _mrope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], **more}}


_QWEN = {
    "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
    | {"size": {"shortest_edge": 64, "longest_edge": 1024}},
    "processor": {"processor_class": "Qwen3VLProcessor"},
}
_QWEN_IDS = {"image_token_id": _FIRST_ID, "vision_start_token_id": _FIRST_ID + 1, "video_token_id": _FIRST_ID + 3}
FAMILIES = {
    "idefics3": {
        "config": {"text_config": _TEXT, "vision_config": _TOWER | {"image_size": 16}, "scale_factor": 2}
        | {"image_token_id": _FIRST_ID, "pad_token_id": 0},
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        "placeholder": "<image>",
        "images": {"image_processor_type": "Idefics3ImageProcessor"}
        | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    },
    "gemma3": {
        "config": {"text_config": _TEXT | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}}
        | {"vision_config": _TOWER | {"image_size": 16}, "mm_tokens_per_image": 4, "image_token_index": _FIRST_ID},
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "named": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "placeholder": "<start_of_image>",
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
    },
    "qwen3_vl": _QWEN
    | {
        "config": {"text_config": _TEXT | _mrope(), "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}}
        | _QWEN_IDS
    },
    "qwen3_5": _QWEN
    | {
        "config": {
            "text_config": _TEXT
            | _mrope(partial_rotary_factor=1.0)
            | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
            | {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
            "vision_config": _QWEN_TOWER,
        }
        | _QWEN_IDS
    },
    "mistral3": {
        "config": {"text_config": _TEXT, "vision_config": _TOWER | {"image_size": 32, "head_dim": 8}}
        | {"image_token_index": _FIRST_ID, "spatial_merge_size": 2},
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "placeholder": "[IMG]",
        "images": {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}}
        | {"patch_size": {"height": 4, "width": 4}},
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES["smolvlm"] = FAMILIES["idefics3"]
for _name, _more in (("qwen3_vl", {}), ("qwen3_5", {"shared_expert_intermediate_size": 16})):
    _config = FAMILIES[_name]["config"]
    _config = _config | {"text_config": _config["text_config"] | _EXPERTS | _more}
    FAMILIES[f"{_name}_moe"] = FAMILIES[_name] | {"config": _config}

_QWEN2_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "in_chans": 3}
_QWEN2_TOWERS = {
    "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
    # A window is two tokens wide, so most pictures span several, and the last of them is only partly filled.
    "qwen2_5_vl": {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
    | {"window_size": 16, "fullatt_block_indexes": [1]},
}
for _name, _class in (("qwen2_vl", "Qwen2VLProcessor"), ("qwen2_5_vl", "Qwen2_5_VLProcessor")):
    FAMILIES[_name] = _QWEN | {
        # These were published before configs had a text_config, and processors a `size`.
        "is_flat": True,
        "config": {key: value for key, value in _TEXT.items() if key != "head_dim"}
        | {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
        | {"sliding_window": 4, "use_sliding_window": False, "tie_word_embeddings": _name == "qwen2_5_vl"}
        | {"vision_config": _QWEN2_TOWER | _QWEN2_TOWERS[_name]}
        | _QWEN_IDS,
        "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
        | {"min_pixels": 64, "max_pixels": 1024},
        "processor": {"processor_class": _class},
    }

_GEMMA4_MARKS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4_MARKS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
# The smallest budget is 70 tokens an image. The window holds that, but not an image together with the text before it.
_GEMMA4_TEXT = _TEXT | {"sliding_window": 72, "global_head_dim": 32, "final_logit_softcapping": 30.0}
_GEMMA4_TEXT |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4_LARGE = _GEMMA4_TEXT | {"use_bidirectional_attention": "vision", "attention_k_eq_v": True}
_GEMMA4_LARGE |= {"num_key_value_heads": 2, "num_global_key_value_heads": 1}
_GEMMA4_TOWER = _TOWER | {"patch_size": 2, "pooling_kernel_size": 2, "num_key_value_heads": 2, "head_dim": 8}
_GEMMA4_TOWER |= {"position_embedding_size": 280, "default_output_length": 70}


def _gemma4(text, **towers):
    ids = {"image_token_id": _FIRST_ID, "audio_token_id": _FIRST_ID + 3, "video_token_id": _FIRST_ID + 6}
    images = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "pooling_kernel_size": 2}
    return {
        "config": {"text_config": text} | towers | ids,
        "tokens": [*_GEMMA4_MARKS.values(), "<|video|>"],
        "named": _GEMMA4_MARKS,
        "placeholder": "<|image|>",
        "processor": {"processor_class": "Gemma4Processor", "image_processor": images | {"max_soft_tokens": 70}},
    }


# Like E2B and E4B: per-layer inputs, layers that reuse keys and values, an audio tower, and causal images.
FAMILIES["gemma4"] = _gemma4(
    _GEMMA4_TEXT
    | {"num_hidden_layers": 4, "layer_types": _GEMMA4_TEXT["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 384, "use_double_wide_mlp": True},
    vision_config=_GEMMA4_TOWER | {"use_clipped_linears": True},
    audio_config={"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    | {"subsampling_conv_channels": [8, 4]},
)
# Like 26B-A4B, and 31B apart from the experts.
FAMILIES["gemma4_large"] = {"model_type": "gemma4"} | _gemma4(
    _GEMMA4_LARGE
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    vision_config=_GEMMA4_TOWER | {"standardize": True},
)
_TOWER_BUFFERS = {"put_min": -1.5, "put_max": 1.5, "std_bias": 0.25, "std_scale": 0.5}
"""Values for Gemma 4's stored buffers, whose initial values would have no effect."""
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def save_vision_model(folder, name, **settings):
    family = FAMILIES[name]
    model_type, fields = family.get("model_type", name), family["config"] | settings
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(fields)))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model)
    for (buffer_name, buffer), (ending, value) in product(model.named_buffers(), _TOWER_BUFFERS.items()):
        if buffer_name.endswith(ending):
            buffer.fill_(value)
    model.bfloat16().save_pretrained(folder)
    if family.get("is_flat"):
        header = {"model_type": model_type, "architectures": [type(model).__name__], "torch_dtype": "bfloat16"}
        (folder / "config.json").write_text(json.dumps(header | fields))
    else:
        _as_published(folder / "config.json")
    template = _TEMPLATE.replace("PLACEHOLDER", family["placeholder"])
    save_tiny_tokenizer(folder, chat_template=template, extra_tokens=family["tokens"], **family.get("named", {}))
    if "images" in family:
        (folder / "preprocessor_config.json").write_text(json.dumps(family["images"]))
    (folder / "processor_config.json").write_text(json.dumps(family["processor"]))
    return folder


def _as_published(file):
    """Real configs state the type for the language model too."""
    config = json.loads(file.read_text())
    config["text_config"]["dtype"] = "bfloat16"
    file.write_text(json.dumps(config))


def save_picture(path, size=(24, 16), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.RandomState(seed).randint(256, size=(size[1], size[0], 3), dtype=np.uint8)).save(path)
    return path


def stock_processor(folder):
    """The model's own class. Most of them want torchvision, though only for video or for a function that PIL's has."""
    settings = json.loads((folder / "processor_config.json").read_text())
    name = settings.pop("processor_class")
    if name in ("Idefics3Processor", "Gemma3Processor"):
        return transformers.AutoProcessor.from_pretrained(folder)
    with mock.patch.dict(sys.modules):
        sys.modules["transformers.models.pixtral.image_processing_pixtral"] = image_processing_pil_pixtral
        from transformers.models.pixtral.processing_pixtral import PixtralProcessor
    processor_class = PixtralProcessor if name == "PixtralProcessor" else getattr(transformers, name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    images = AutoImageProcessor.from_pretrained(folder)
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        if name == "Gemma4Processor":
            return processor_class(None, images, tokenizer, None)
        return processor_class(images, tokenizer, **settings)


def stock_inputs(processor, row, folder, prompt=False):
    """`row` has typed parts, and paths relative to `folder`."""
    text = processor.tokenizer.apply_chat_template(row["messages"], tokenize=False, add_generation_prompt=prompt)
    images = [[str(folder / name) for name in row["images"]]] if row.get("images") else None
    return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")


def stock_image_loss(model, processor, rows, folder):
    """The mean over the tokens of all answers, one example at a time."""
    total, count = 0, 0
    for row in rows:
        inputs = stock_inputs(processor, row, folder)
        ids, trained = inputs["input_ids"][0], []
        for end, message in enumerate(row["messages"]):
            if message["role"] == "assistant":
                start = _length(processor, row, folder, end, prompt=True)
                trained += range(start, _length(processor, row, folder, end + 1) - 1)
        logits = model(**inputs, use_cache=False).logits[0]
        places = torch.tensor(trained)
        total = total + torch.nn.functional.cross_entropy(logits[places - 1], ids[places], reduction="sum")
        count += len(trained)
    return total / count


def _length(processor, row, folder, turns, prompt=False):
    messages = row["messages"][:turns]
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = row.get("images", [])[: parts.count({"type": "image"})]
    return stock_inputs(processor, {"messages": messages, "images": images}, folder, prompt)["input_ids"].size(1)


def turn(role, *parts):
    """None stands for an image."""
    return {"role": role, "content": [{"type": "text", "text": p} if p else {"type": "image"} for p in parts]}
