description: Llama-3.2-3B, all weights, on one 80 GB card
model: llama32_3b
method: full
hardware: 1xa100_80gb
data:
  max_length: 4096
  overlong: error
  eval_fraction: 0
train:
  batch_size: 32
  schedule: cosine
  epochs: 1
  lr: 2e-5
