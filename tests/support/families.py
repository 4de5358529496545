"""The family table: tiny configs that turn on whatever sets each family apart."""

from tests.support.checkpoints import tiny_checkpoint

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {
    "head_dim": ...,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rms_norm_eps": 0.01,
    "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7},
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "routed_scaling_factor": 1.7,
    **EXPERTS,
}
GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "shared_intermediate_size": 48, **GRANITE}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 24, "tie_word_embeddings": True}
NO_PAD = {"pad_token_id": 0}

NATIVE = {
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v2-grouped": LATENT
    | GROUPS
    | {"q_lora_rank": 48, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | GROUPS | {"q_lora_rank": 48},
    "ernie4_5": {"use_bias": True},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 32},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "rope_parameters": {
            FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
            SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "glm": NO_PAD,
    "glm4": NO_PAD,
    "glm4_moe": EXPERTS | {"n_routed_experts": 8, "use_qk_norm": True, "attention_bias": True},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "rope_parameters": YARN | {"truncate": False},
    },
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | {"num_local_experts": 4},
    "granitemoehybrid": MAMBA
    | {
        "num_local_experts": 4,
        "num_hidden_layers": 4,
        "layer_types": ["mamba", "attention", "mamba", "mamba"],
    },
    "granitemoehybrid-dense": MAMBA
    | {
        "num_local_experts": 0,
        "layer_types": ["attention", "mamba"],
        "position_embedding_type": "rope",
        "mamba_n_groups": 2,
        "mamba_proj_bias": True,
    },
    "hunyuan_v1_dense": {
        "rope_parameters": {"rope_type": "dynamic", "alpha": 10.0, "factor": 1.0, "rope_theta": 1e3}
    },
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": [1, 2]},
    "llama": {"rms_norm_eps": 0.01},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama4_text": {
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 96,
        "num_local_experts": 4,
        "attention_chunk_size": 12,
        "floor_scale": 4,
        "attn_scale": 0.3,
    },
    "ministral": {"sliding_window": 8, "layer_types": [SLIDING, FULL]},
    "mistral": {"sliding_window": 24},
    "mixtral": {"num_local_experts": 4, "sliding_window": 20},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3},
    "phi3": NO_PAD | {"sliding_window": 30, "partial_rotary_factor": 0.75},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_moe": EXPERTS
    | {
        "num_experts": 6,
        "shared_expert_intermediate_size": 64,
        "use_sliding_window": True,
        "sliding_window": 8,
    },
    "qwen3": {"head_dim": 32, "rms_norm_eps": 0.01},
    "qwen3-biased": {"attention_bias": True, "num_key_value_heads": 1},
    "qwen3_moe": EXPERTS | {"num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_next": EXPERTS
    | {
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", FULL, "linear_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
    },
}
"""By model_type, which may be followed by a dash and the name of a variant."""

FOREIGN = {
    "cohere2": NO_PAD
    | {"head_dim": ..., "sliding_window": 8, "layer_types": [SLIDING, FULL], "logit_scale": 0.5},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": [SLIDING, FULL] * 2,
        "sliding_window": 8,
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 16,
        "laurel_rank": 8,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gemma4_text": {
        "layer_types": [SLIDING, FULL],
        "sliding_window": 8,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
    },
    "glm4_moe_lite": LATENT | {"q_lora_rank": 48, "v_head_dim": 16},
    "gpt2": {"head_dim": ..., "num_key_value_heads": ...},
    "opt": {"head_dim": ..., "num_key_value_heads": ..., "ffn_dim": 128, "word_embed_proj_dim": 32},
    "phimoe": {"num_local_experts": 4, "sliding_window": 8},
}
"""These have no family, and run through transformers' modules."""

ROWS = NATIVE | FOREIGN

REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "llama",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "granitemoe",
    "openai-community/gpt2": "gpt2",
}
"""Published checkpoints that are tested too, each with its model_type."""


def row_checkpoint(folder, row, **more):
    return tiny_checkpoint(folder, row.partition("-")[0], **ROWS[row] | more)
