description: Llama-2-70B, QLoRA with ZeRO-3 on four cards of 40 GB or more
model: llama2_70b
method: qlora
strategy: zero3
# Each rank loads the whole 4-bit model before it is sharded, so smaller cards do not help.
hardware: 4xa100_40gb
data:
  max_length: 4096
train:
  lr: 1e-4
