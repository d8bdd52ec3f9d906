name: Qwen/Qwen3.5-9B
shape:
  model_type: qwen3_5
  tie_word_embeddings: false
  text_config:
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 32
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    vocab_size: 248320
    max_position_embeddings: 262144
  vision_config:
    out_hidden_size: 4096
