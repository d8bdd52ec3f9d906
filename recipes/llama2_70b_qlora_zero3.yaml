description: Llama-2-70B, QLoRA with ZeRO-3 on four 40 GB cards
model: llama2_70b
method: qlora
strategy: zero3
hardware: 4xa100_40gb
data:
  max_length: 4096
  overlong: error
  eval_fraction: 0
train:
  lr: 1e-4
  epochs: 1
  batch_size: 16
