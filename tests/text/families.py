"""Tiny models of the causal families in `transformers`, and FlashAttention's path without CUDA."""

import inspect

import torch
import transformers
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations import flash_attention
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
FLASH = "flash_attention_2"
_SIZES = {
    128: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    32: "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim "
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim n_inner dff "
    "shared_intermediate_size intermediate_size_mlp decoder_ffn_dim encoder_ffn_dim d_inner "
    "expert_ffn_hidden_size ffn_hidden_size dense_intermediate_size lru_width mamba_d_ssm",
    16: "head_dim d_head kv_channels v_head_dim global_head_dim kv_lora_rank q_lora_rank o_lora_rank "
    "qk_head_dim linear_key_head_dim linear_value_head_dim index_head_dim mamba_d_state "
    "ssm_state_size state_size hidden_size_per_layer_input swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size chunk_size",
    6: "sliding_window attention_chunk_size",  # shorter than most documents
    4: "num_experts num_local_experts n_routed_experts moe_num_experts num_hidden_layers n_layer "
    "n_layers num_layers decoder_layers encoder_layers zero_expert_num",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads num_experts_per_tok moe_topk moe_k top_k "
    "linear_num_key_heads linear_num_value_heads index_n_heads o_groups",
    1: "n_group topk_group n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SPECIAL = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "codegen": {"n_head": 4},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 16, "attn_layer_indices": [1]},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "falcon_h1": {"mamba_n_heads": 2, "mamba_d_head": 16},
}


def _options(config):
    """Return the arguments that make a small config of the same kind, without dropout."""
    options, layers = {}, getattr(config, "num_hidden_layers", None)
    taken = inspect.signature(type(config).__init__).parameters
    for name, value in vars(config).items():
        if name not in taken:
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = {"model_type": value.model_type, **_options(value)}
        elif name in _SMALL and type(value) is int:
            options[name] = min(value, _SMALL[name]) if value > 0 else value
        elif name in ("head_dim", "num_key_value_heads", "num_experts_per_tok") and value is None:
            options[name] = _SMALL[name]
        elif name in _SMALL and type(value) is list and len(value) == layers:
            options[name] = [_SMALL[name]] * 4
        elif type(value) is list and len(value) == layers and layers > 4:
            kinds = list(dict.fromkeys(value))
            options[name] = (kinds[:1] * 4 + kinds[1:])[-4:]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value > 3:
            options[name] = 0 if name.startswith("pad") else 127
        elif ("drop" in name or "jitter" in name) and type(value) is float:
            options[name] = 0.0
        elif name in ("is_decoder", "causal"):
            options[name] = True
    return options | _SPECIAL.get(config.model_type, {})


def tiny(family, attention="sdpa"):
    """Raises if the family cannot be made small, or lacks this attention."""
    options = _options(transformers.AutoConfig.for_model(family))
    config = transformers.AutoConfig.for_model(family, **options)
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        assert sum(each.numel() for each in build(config).parameters()) < 20e6, "too large"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = build(config, attn_implementation=attention, dtype=torch.float32)
        for each in model.parameters():  # the usual small weights would hide a leak
            if each.ndim > 1 and each.is_floating_point():
                torch.nn.init.normal_(each, std=0.15)
    return model.eval()


def _attend(query, key, value, causal, softmax_scale, window_size=(-1, -1), **_):
    allowed = torch.ones(query.shape[-3], key.shape[-3], dtype=torch.bool)
    allowed = allowed.tril() if causal else allowed
    allowed = allowed.triu(-window_size[0]) if window_size[0] >= 0 else allowed
    heads = (each.transpose(-3, -2) for each in (query, key, value))
    options = {"attn_mask": allowed, "scale": softmax_scale, "enable_gqa": True}
    result = torch.nn.functional.scaled_dot_product_attention(*heads, **options)
    return result.transpose(-3, -2).contiguous()


def _attend_each(query, key, value, cu_seqlens_q, window_size=(-1, -1), softcap=None, **options):
    pieces = (each.split(cu_seqlens_q.diff().tolist()) for each in (query, key, value))
    options["window_size"] = window_size
    return torch.cat([_attend(*each, **options) for each in zip(*pieces, strict=True)])


def replace_flash_kernels(monkeypatch):
    """Replace only the two kernels, so that `transformers` still chooses between them."""

    base = transformers.PreTrainedModel
    check = base._check_and_adjust_attn_implementation

    def choose(model, attn_implementation, *others, **options):
        if attn_implementation != FLASH:
            return check(model, attn_implementation, *others, **options)
        assert model._supports_flash_attn, "unsupported"
        return FLASH

    kernels = _attend, _attend_each, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr(base, "_check_and_adjust_attn_implementation", choose)
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *_: None)  # float32 will do
