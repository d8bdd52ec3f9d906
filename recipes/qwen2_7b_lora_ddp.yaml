description: Qwen2-7B, bf16 LoRA with DDP at 4,096 tokens; add launch.hostfile=FILE for several machines
model: qwen2_7b
method: lora
precision: bf16
strategy: ddp
hardware: 8xa100_40gb
data:
  max_length: 4096
  overlong: error
  eval_fraction: 0
train:
  batch_size: 32
  recompute: all
  epochs: 1
