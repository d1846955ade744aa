"""A tiny random instance of any causal-LM family in transformers."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB = 400
MOST_PARAMETERS = 20_000_000

# A small value, and the keys that take it in any config that has them.
_SMALL = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size "
    "pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab "
    "ngram_vocab_size_base audio_vocab_size",
    128: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
    48: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff "
    "dim_ff n_inner feed_forward_size dense_intermediate_size intermediate_size_mlp "
    "first_dense_intermediate_size mlp_only_intermediate_size",
    32: "hidden_size d_model n_embd emb_dim embedding_size input_embedding_size "
    "output_embedding_size word_embed_proj_dim projector_hidden_size",
    24: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
    "shared_experts_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    16: "head_dim swa_head_dim global_head_dim dim_head attention_head_size kv_channels "
    "v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim "
    "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim "
    "router_hidden_size mamba_chunk_size chunk_size pronunciation_embed_dim shape_embed_dim",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size "
    "hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank loop_gate_rank",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_decoder_layers num_encoder_layers num_experts num_local_experts n_routed_experts "
    "moe_num_experts mamba_n_heads mamba_num_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads num_decoder_attention_heads "
    "num_encoder_attention_heads swa_num_attention_heads swa_num_key_value_heads "
    "linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads index_num_heads "
    "indexer_n_heads num_experts_per_tok moe_k moe_topk zero_expert_num o_groups n_mamba_heads "
    "num_experts_per_token attn_layer_period split_ngram_parts",
    1: "n_group num_expert_group topk_group n_groups first_k_dense_replace attn_layer_offset",
    0: "num_kv_shared_layers",
}
SMALL = {key: value for value, keys in _SMALL.items() for key in keys.split()}

# What a family needs besides. None leaves a key at its default.
_LATENT = {"head_dim": 8}
_BYTES = {"hidden_size_global": 32, "num_hidden_layers": 2}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_ONE_KIND = {"layer_types": ["full_attention"] * 4}
_DOTS = _ONE_KIND | {"per_layer_config": {}, "n_shared_experts": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_ZAMBA = {"layers_block_type": ["mamba", "hybrid"] * 2}
NEEDS = {
    "axk1": _LATENT,
    "bailing_hybrid": {"layer_group_size": 2},
    "blt": {"encoder_config": _BYTES, "decoder_config": _BYTES},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v3": _LATENT,
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "text_config": _DOTS,
        "vision_config": {"num_hidden_layers": None, "adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32},
    },
    "dots3_note_text": _DOTS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": _LATENT,
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [8, 16]},
    "xmod": {"default_language": "en_XX"},
    "youtu": _LATENT,
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}

# Options that change how a family's blocks are built. They are checked, and not counted.
VARIANTS = {
    "bloom:post_norm_residual": {"apply_residual_connection_post_layernorm": True},
    "doge:experts": {"is_moe": True, "num_experts": 16},
    "falcon:sequential": {"parallel_attn": False},
    "falcon:two_norms": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma3n_text:shared_keys": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gemma4_text:experts": {"enable_moe_block": True, "top_k_experts": 2},
    "granite:scaled": {"residual_multiplier": 0.22},
    "granitemoehybrid:dense": {"num_local_experts": 0},
    "nemotron_h:dense": {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]},
    "opt:post_norm": {"do_layer_norm_before": False, "word_embed_proj_dim": 16},
    "rwkv:rescaled": {"rescale_every": 2},
    "stablelm:parallel": {"use_parallel_residual": True},
}


def small_settings(config_class, needs):
    default = config_class()
    stored = vars(default)
    settings = {key: SMALL[key] for key in stored if key in SMALL}
    for key, value in stored.items():
        if key.endswith("token_id") and isinstance(value, int | list):
            settings[key] = 1 + len(key) % 3 if key != "pad_token_id" else 0
    if "is_decoder" in stored:
        settings["is_decoder"] = True
    settings |= needs
    for key in config_class.sub_configs:
        if (part := getattr(default, key, None)) is not None:
            small = small_settings(type(part), needs.get(key, {}))
            settings[key] = small | ({"model_type": part.model_type} if part.model_type else {})
    return {key: value for key, value in settings.items() if value is not None}


def weightless(family, **options):
    kind = family.partition(":")[0]
    needs = NEEDS.get(kind, {}) | VARIANTS.get(family, {}) | options
    config = CONFIG_MAPPING[kind](**small_settings(CONFIG_MAPPING[kind], needs))
    with torch.device("meta"):
        return config, AutoModelForCausalLM.from_config(config)


@torch.no_grad()
def build(family, **options):
    config, shell = weightless(family, **options)
    count = sum(weight.numel() for weight in shell.parameters())
    assert count <= MOST_PARAMETERS, f"{count:,} parameters"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        # Fresh gains are 1 and many fresh weights 0, which would hide a mix-up between modules.
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()
