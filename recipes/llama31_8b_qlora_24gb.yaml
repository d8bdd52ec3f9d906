description: Llama-3.1-8B, QLoRA on one 24 GB card
model: llama31_8b
method: qlora
hardware: 1x4090
data:
  max_length: 8192
  overlong: error
  eval_fraction: 0
train:
  epochs: 1
  batch_size: 16
