description: Qwen3-4B learns from Qwen3-32B on one 24 GB card, which holds one model at a time
# Add data.path=FILE. Rows without answers will do, since the teacher then writes them.
model: qwen3_4b
method: lora
objective: distill
hardware: 1x4090
teacher:
  name: Qwen/Qwen3-32B
data:
  max_length: 1024
  overlong: error
  template_options: {enable_thinking: false}
  eval_fraction: 0.02
rollout:
  max_tokens: 1024
train:
  epochs: 1
  batch_size: 16
