description: Mistral-Nemo from its 4-bit checkpoint, QLoRA on Colab's T4, with a checkpoint every 10 steps
model: nemo12b_4bit
method: qlora
hardware: 1xt4
data:
  overlong: error
  eval_fraction: 0
train:
  batch_size: 8
  optimizer: adamw_8bit
  save_every: 10
  keep_checkpoints: 1
  epochs: 1
