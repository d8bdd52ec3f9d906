description: Qwen3-8B learns grade-school arithmetic from a checked answer, with GRPO on one 24 GB card
# Add data.path=openai/gsm8k data.subset=main, or a file of your own with the columns question and answer.
model: qwen3_8b
method: qlora
objective: grpo
hardware: 1x4090
data:
  max_length: 384
  overlong: error
  system: Work it out in a few short steps, and end with the number alone. /no_think
  eval_fraction: 0
reward:
  functions: [number]
rollout:
  max_tokens: 512
train:
  epochs: 1
  batch_size: 16
