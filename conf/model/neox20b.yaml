name: EleutherAI/gpt-neox-20b
shape:
  model_type: gpt_neox
  hidden_size: 6144
  intermediate_size: 24576
  num_hidden_layers: 44
  num_attention_heads: 64
  vocab_size: 50432
  tie_word_embeddings: false
  hidden_act: gelu_fast
  max_position_embeddings: 2048
