name: meta-llama/Llama-2-7b-hf
shape:
  model_type: llama
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  head_dim: 128
  vocab_size: 32000
  tie_word_embeddings: false
  max_position_embeddings: 4096
