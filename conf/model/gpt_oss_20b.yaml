name: openai/gpt-oss-20b
shape:
  model_type: gpt_oss
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  sliding_window: 128
  num_local_experts: 32
  num_experts_per_tok: 4
  vocab_size: 201088
  tie_word_embeddings: false
  max_position_embeddings: 131072
  quantization_config:
    quant_method: mxfp4
