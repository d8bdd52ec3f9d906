description: Qwen3.5-35B-A3B, QLoRA on one 48 GB card, with the routed experts frozen
model: qwen35_35b_a3b
method: qlora
hardware: 1xl40s
data:
  max_length: 8192
  overlong: error
  eval_fraction: 0
train:
  epochs: 1
  batch_size: 16
