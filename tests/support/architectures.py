"""A tiny checkpoint of any architecture that transformers has, made from its default config, towers included."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

from finetune_trainer.base.comparison import randomize
from finetune_trainer.checks.conditioning import condition_weights, well_conditioned
from finetune_trainer.checks.miniature import MiniatureScale, miniature, shrink_config
from finetune_trainer.data.sources.model_parts import TEXT_CONFIGS
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.towers import drop_towers

SCALE = MiniatureScale(vocabulary=256, threshold=32, rope_length=48)
WRAPPERS = {*modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, "audioflamingo3", "musicflamingo"}
MODEL_TYPES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS})
MAX_PARAMETERS = 150_000_000


def _rope(**parameters):
    return {"rope_type": "default", "rope_theta": 1e4, **parameters}


_HALF_ROTARY = {"rope_parameters": _rope(partial_rotary_factor=0.5)}
_OMNI = {"vision_start_token_id": 200}
_TWO_EXPERTS = {"num_experts_per_tok": 2}
# What the default configs leave out, or make too deep to compare in fp32.
SETTINGS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_hidden_layers": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "kolibri1_1": {"num_hidden_layers": 5},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "chameleon": {"vocabulary_map": {"<image>": 200, "IMGIMGAZ": 201}},
    "deepseek_ocr2": {"text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"], **_TWO_EXPERTS}},
    "emu3": {"vocabulary_map": {"<image>": 200, "<|extra_200|>": 201}, "vq_config": {"base_channels": 32}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "hunyuan_vl": {"text_config": {"head_dim": 128, "rope_parameters": _rope(mrope_section=[16] * 4)}},
    "inkling_mm_model": {"vision_config": {"num_hidden_layers": 4, "patch_size": 4}},
    "qwen2_5_omni": {"thinker_config": _OMNI},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe": {"thinker_config": _OMNI | {"text_config": {"head_dim": 128}}},
    "qwen3_omni_moe_thinker": _OMNI | {"text_config": {"head_dim": 128}},
    "step3p7": {"text_config": {"sliding_window": 512}},
    "vibevoice_asr": {f"{kind}_tokenizer_encoder_config": {"num_filters": 2} for kind in ("acoustic", "semantic")},
}
SETTINGS |= {name: {"text_config": _HALF_ROTARY} for name in ("glm46v", "glm4v", "glmga")}
SETTINGS |= {name: {"adapter_config": {"vision_feature_layer": [0]}} for name in ("molmo2", "molmo3")}
SETTINGS["glm4v_moe"] = {"text_config": _HALF_ROTARY | {"head_dim": 128}}
SETTINGS["cohere_compass"] = {"text_config": SETTINGS["cohere_compass_text"]}


def save_default_config(model_type, folder):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SETTINGS.get(model_type, {})))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    config.save_pretrained(folder)
    return config


def save_tiny_checkpoint(model_type, folder, lively=True, *, for_bf16=False):
    """Returns its class. `lively` weights are large enough to show a fault in whatever they multiply.

    `for_bf16` makes it well conditioned, and has every token take every expert, so that rounding changes no route.
    """
    config = save_default_config(model_type, folder)
    architecture = miniature(find_architecture(folder, CAUSAL_LM, trust_remote_code=False), SCALE)
    if for_bf16:
        architecture = well_conditioned(architecture, keep_top_k=False)
    model_class = architecture.outer_class or architecture.model_class
    fields = architecture.config.to_dict()
    if architecture.outer_class:
        fields = config.to_dict() | {"thinker_config": fields, "enable_audio_output": False}
    torch.manual_seed(0)
    model = _with_small_towers(model_class, fields) if architecture.multimodal else architecture.build("eager")
    if for_bf16:
        condition_weights(language_model(model), torch.bfloat16)
    elif lively:
        randomize(model)
    model.save_pretrained(folder)
    if model_type == "qwen2_5_omni":
        torch.save({}, folder / "spk_dict.pt")
    return model_class


def class_of(folder):
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name)


def load_stock(folder, dtype=torch.float32, **options):
    return class_of(folder).from_pretrained(str(folder), attn_implementation="eager", dtype=dtype, **options)


def load_text_path(folder, attention="eager", dtype=torch.float32):
    """Stock's model less its towers, to compare gradients with. It raises if text does pass through one."""
    model = language_model(class_of(folder).from_pretrained(folder, attn_implementation=attention, dtype=dtype))
    if model.config.model_type in WRAPPERS:
        drop_towers(model)
    model.config.use_cache = model.config.get_text_config().use_cache = False
    return model


def language_model(model):
    return getattr(model, "thinker", model)


def _with_small_towers(model_class, fields):
    """No tower is run, so it only has to be built. One that cannot be made narrow is only made shallow."""
    for shrink in (_narrow, _shallow):
        try:
            config = model_class.config_class.from_dict(
                _towers(model_class, fields, shrink), attn_implementation="eager"
            )
            with torch.device("meta"):
                size = sum(parameter.numel() for parameter in model_class(config).parameters())
            if size > MAX_PARAMETERS:
                raise MemoryError(f"its towers keep {size:,} parameters")
            return model_class(config)
        except Exception:
            if shrink is _shallow:
                raise
    return None


def _towers(model_class, fields, shrink):
    def changed(name, value):
        if name == "thinker_config":
            return _towers(model_class, value, shrink)
        is_tower = name.endswith("_config") and isinstance(value, dict) and name not in TEXT_CONFIGS
        return shrink(value) if is_tower else value

    return {name: changed(name, value) for name, value in fields.items()}


def _narrow(tower):
    outputs = {name: value for name, value in tower.items() if name in ("out_hidden_size", "text_hidden_size")}
    return shrink_config(_shallow(tower), SCALE, depth=None) | outputs


def _shallow(tower):
    depths = ("depth", "num_hidden_layers", "encoder_layers", "num_layers", "num_global_layers")
    layers = tower.get("num_hidden_layers") or tower.get("depth")

    def changed(name, value):
        if name == "per_layer_config":
            return None
        if isinstance(value, list) and len(value) == layers:
            return value[:1]
        if isinstance(value, dict) and name.endswith("_config"):
            return _shallow(value)
        return 1 if name in depths and isinstance(value, int) else value

    return {name: changed(name, value) for name, value in tower.items()}
