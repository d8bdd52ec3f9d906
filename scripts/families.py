"""Today's model families, each as transformers' default config with what makes its published checkpoints particular.

The manual's table and tests/model/families/test_families.py both come from this list.
"""

_WINDOW = {"sliding_window": 12}  # short, so that the tests' examples reach beyond it
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 48,
    "long_factor": [4.0] * 48,
    "original_max_position_embeddings": 48,
}

FAMILIES = {
    "qwen3_5": {"text_config": {"num_hidden_layers": 4}},
    "qwen3_5_moe": {"text_config": {"num_hidden_layers": 4}},
    "gemma3": {"text_config": _WINDOW | {"num_hidden_layers": 6}},
    "gemma4": {
        "text_config": _WINDOW | {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "final_logit_softcapping": 30.0},
        "vision_config": {},
        "audio_config": {},
    },
    "mistral3": {"text_config": {"model_type": "ministral3", "num_hidden_layers": 2}},
    "gpt_oss": _WINDOW | {"num_hidden_layers": 2},
    "qwen3_moe": {"num_hidden_layers": 2},
    "glm4_moe": {"num_hidden_layers": 2},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "nemotron_h": {"n_groups": 2},
    "phi3": {"num_hidden_layers": 2, "rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 48},
    "olmo3": _WINDOW | {"num_hidden_layers": 4},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0]},
}
