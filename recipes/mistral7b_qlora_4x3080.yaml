description: Mistral-7B-Instruct, QLoRA on four RTX 3080s; takes a one-column Text CSV as it is
model: mistral7b
method: qlora
hardware: 4x3080
# The 4-bit model fits each 10 GiB card, so the plan is DDP. strategy=zero3_offload works too, and is slower.
data:
  overlong: error
  eval_fraction: 0
train:
  epochs: 1
  batch_size: 16
