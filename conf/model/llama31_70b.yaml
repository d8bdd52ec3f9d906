name: meta-llama/Llama-3.1-70B
shape:
  model_type: llama
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 128256
  tie_word_embeddings: false
  max_position_embeddings: 131072
