description: Llama-3.1-70B, QLoRA with ZeRO-3 on two 24 GB cards
# Its large vocabulary leaves no room for the shards, so they wait in about 54 GiB of host memory.
model: llama31_70b
method: qlora
hardware: 2x4090
data:
  max_length: 2048
  overlong: error
  eval_fraction: 0
train:
  lr: 1e-4
  epochs: 1
  batch_size: 16
