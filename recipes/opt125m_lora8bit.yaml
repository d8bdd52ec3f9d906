description: OPT-125m, 8-bit LoRA in fp16 on one T4; plain text in blocks of 1,024 tokens
model: opt125m
method: lora8bit
precision: fp16
hardware: 1xt4
data:
  max_length: 1024
  overlong: error
  eval_fraction: 0
train:
  recompute: all
  epochs: 1
  batch_size: 16
  lr: 2e-4
