"""Tiny quantized models, made and read by bitsandbytes, compressed-tensors and transformers."""

import json

import bitsandbytes
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
)
from transformers.pytorch_utils import Conv1D

from support.models import save_tiny_model

WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
"""Widths that are whole blocks of 64."""
_FP8_BLOCK = 32
_COMPRESSED = {
    "fp8 by row": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "fp8 in ragged blocks": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [48, 32]},
    "int8": {"num_bits": 8, "type": "int", "strategy": "channel"},
    "int4 with zero points": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False},
    "nvfp4": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
}
FORMATS = ["bitsandbytes", "bitsandbytes fp4", "fp8", "mxfp4", *_COMPRESSED]


def load_in_nf4(folder, dtype=torch.float32, **settings):
    """With bitsandbytes' own layers. It leaves fused experts as they are."""
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype} | settings
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    return load_model(folder, quantization_config=config, dtype=dtype).train()


@torch.no_grad()
def round_experts_to_nf4(model):
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.ndim == 3:
            packed = bitsandbytes.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
            weight.copy_(bitsandbytes.functional.dequantize_4bit(*packed))
    return model


def load_in_int8(folder, dtype=torch.float32):
    """Plain layers that hold the weights of `load_in_8bit`, whose own layers would round the activations too.

    That leaves fused experts as they are, so they go through the same function here.
    """
    model, config = load_model(folder, dtype), BitsAndBytesConfig(load_in_8bit=True)
    layers = dict(load_model(folder, dtype, quantization_config=config).named_modules())
    for name, weight in model.named_parameters():
        layer = layers[path := name.rpartition(".")[0]]
        if isinstance(layer, bitsandbytes.nn.Linear8bitLt) and name.endswith("weight"):
            values = bitsandbytes.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
            weight.data.copy_(values.T if isinstance(model.get_submodule(path), Conv1D) else values)
        elif ".experts." in name and weight.ndim == 3:
            codes, scales, _ = bitsandbytes.functional.int8_vectorwise_quant(weight.data.half().flatten(0, 1))
            weight.data.copy_(bitsandbytes.functional.int8_vectorwise_dequant(codes, scales).view_as(weight))
    return model.train()


def load_quantized(folder, quantization):
    """The reference for a job with this model.quantization."""
    return round_experts_to_nf4(load_in_nf4(folder)) if quantization == "nf4" else load_in_int8(folder)


def with_peft(model, modules, parameters=None):
    """PEFT's model with random adapters, and their values."""
    torch.manual_seed(0)
    config = LoraConfig(
        r=4, lora_alpha=8, target_modules=modules, target_parameters=parameters, init_lora_weights=False
    )
    model = get_peft_model(model, config)
    return model, {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}


def save_quantized(folder, kind):
    """Returns stock's model of plain layers for the checkpoint that it writes."""
    if kind.startswith("bitsandbytes"):
        save_tiny_model(folder / "plain", tie_word_embeddings=False, **WIDE)
        settings = {"bnb_4bit_quant_type": "fp4"} if kind.endswith("fp4") else {"bnb_4bit_use_double_quant": True}
        load_in_nf4(folder / "plain", **settings).save_pretrained(folder, max_shard_size="150KB")
        return load_model(folder).dequantize()
    if kind == "fp8":
        _save_fp8(save_tiny_model(folder, "mixtral", **WIDE))
        return load_model(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    if kind == "mxfp4":
        _save_mxfp4(save_tiny_model(folder, "gpt_oss", **WIDE))
        return load_model(folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    _save_compressed(save_tiny_model(folder, **WIDE), _COMPRESSED[kind])
    model = load_model(folder, quantization_config=CompressedTensorsConfig(dequantize=True))
    plain = AutoModelForCausalLM.from_config(model.config, attn_implementation="eager", dtype=torch.float32)
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    return plain


def load_model(folder, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", device_map="cpu", **options
    )


def _save_fp8(folder):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name or ".experts." in name]:
        blocks = tensors[name].unflatten(1, (-1, _FP8_BLOCK)).unflatten(0, (-1, _FP8_BLOCK))
        scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).reshape(tensors[name].shape).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    replace_weights(folder, tensors, {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK, _FP8_BLOCK]})


def _save_mxfp4(folder):
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        grid = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, grid, generator=generator, dtype=torch.uint8)
    replace_weights(folder, tensors, {"quant_method": "mxfp4"})


def replace_weights(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}, indent=2))


@torch.no_grad()
def _save_compressed(folder, weights):
    model = load_model(folder)
    group = {"targets": ["Linear"], "weights": weights}
    if weights["num_bits"] == 8:
        group["input_activations"] = {"num_bits": 8, "type": weights["type"], "strategy": "token", "dynamic": True}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            largest = layer.weight.abs().max()
            bound = largest * (1 + torch.rand(layer.weight_scale.shape, generator=torch.Generator().manual_seed(0)))
            global_scale = None
            if hasattr(layer, "weight_global_scale"):
                global_scale = layer.weight_global_scale.copy_(generate_gparam(-2 * largest, 2 * largest))
            scale, zero_point = calculate_qparams(-0.7 * bound, bound, scheme.weights, global_scale)
            layer.weight_scale.copy_(scale)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
