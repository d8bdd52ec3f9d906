description: Mixtral-8x7B, all weights, ZeRO-3 on eight 80 GB A100s, packed to 32,768 tokens, with ChatML
model: mixtral8x7b
model.chat_template: chatml
model.new_tokens: ["<|im_start|>", "<|im_end|>"]
method: full
strategy: zero3
hardware: 8xa100_80gb
data:
  max_length: 32768
  overlong: error
  eval_fraction: 0.1
train:
  batch_size: 64
  pack_tokens: 32768
  lr: 1e-5
  schedule: cosine
  optimizer: adamw_8bit
  router_loss: 0.02
  # A checkpoint is 260 GiB.
  save_minutes: 120
  keep_checkpoints: 1
  epochs: 1
eval:
  per_epoch: 4
  keep_best: false
