name: Qwen/Qwen2-7B
shape:
  model_type: qwen2
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  head_dim: 128
  vocab_size: 152064
  tie_word_embeddings: false
  max_position_embeddings: 131072
