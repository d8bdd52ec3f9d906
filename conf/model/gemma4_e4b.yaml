name: google/gemma-4-E4B-it
shape:
  model_type: gemma4
  tie_word_embeddings: true
  text_config:
    hidden_size: 2560
    intermediate_size: 10240
    num_hidden_layers: 42
    num_kv_shared_layers: 18
    num_attention_heads: 8
    num_key_value_heads: 2
    head_dim: 256
    global_head_dim: 512
    sliding_window: 512
    hidden_size_per_layer_input: 256
    final_logit_softcapping: 30.0
    vocab_size: 262144
    max_position_embeddings: 131072
  vision_config:
    model_type: gemma4_vision
  audio_config:
    model_type: gemma4_audio
