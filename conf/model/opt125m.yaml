name: facebook/opt-125m
shape:
  model_type: opt
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  vocab_size: 50272
  tie_word_embeddings: true
  ffn_dim: 3072
  max_position_embeddings: 2048
