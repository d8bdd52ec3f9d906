name: mistralai/Mixtral-8x7B-v0.1
shape:
  model_type: mixtral
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 32000
  tie_word_embeddings: false
  sliding_window: null
  num_local_experts: 8
  num_experts_per_tok: 2
  max_position_embeddings: 32768
