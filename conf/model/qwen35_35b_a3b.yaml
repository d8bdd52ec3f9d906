name: Qwen/Qwen3.5-35B-A3B
shape:
  model_type: qwen3_5_moe
  tie_word_embeddings: false
  text_config:
    hidden_size: 2048
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    num_experts: 256
    num_experts_per_tok: 8
    num_hidden_layers: 40
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    vocab_size: 248320
    max_position_embeddings: 262144
  vision_config:
    out_hidden_size: 2048
