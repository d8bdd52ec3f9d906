description: Qwen3.5-9B on images, QLoRA on one 24 GB card
model: qwen35_9b
method: qlora
hardware: 1x4090
data:
  image_size: 1024
  max_length: 4096
  eval_fraction: 0.05
train:
  epochs: 2
  batch_size: 16
