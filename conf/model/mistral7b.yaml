name: mistralai/Mistral-7B-Instruct-v0.2
shape:
  model_type: mistral
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 32000
  tie_word_embeddings: false
  sliding_window: null
  max_position_embeddings: 32768
