description: Llama-3.1-70B, QLoRA with ZeRO-3 on two 24 GB cards
model: llama31_70b
method: qlora
hardware: 2x4090
data:
  max_length: 2048
train:
  lr: 1e-4
