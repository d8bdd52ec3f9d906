description: gpt-oss-20b, QLoRA of attention and experts on one 24 GB card
model: gpt_oss_20b
method: qlora
hardware: 1x4090
lora:
  r: 8
  alpha: 16
  targets: [all-linear, experts]
data:
  max_length: 4096
  overlong: error
  eval_fraction: 0
train:
  epochs: 1
  batch_size: 16
