name: mistralai/Mistral-Nemo-Base-2407
shape:
  model_type: mistral
  hidden_size: 5120
  intermediate_size: 14336
  num_hidden_layers: 40
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 131072
  tie_word_embeddings: false
  sliding_window: null
  max_position_embeddings: 131072
