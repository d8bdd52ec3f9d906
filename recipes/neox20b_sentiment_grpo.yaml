description: GPT-NeoX-20B in 8 bits learns to continue film reviews positively, with GRPO on two A100s
# Add data.path=FILE, with the reviews in a column named text.
recipe: neox20b_lora8bit
objective: grpo
data:
  text: text
  max_length: 12  # only the first words of each review are given
  overlong: truncate
  eval_fraction: 0.05
reward:
  functions: model:distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE
rollout:
  max_tokens: 32
  kl: 0.1  # without it, the model earns the reward by repeating words of praise
train:
  max_steps: 100
  lr: 2e-4
