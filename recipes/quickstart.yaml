description: QLoRA on a 135M model, on any machine; the bundled sample teaches it to talk like a pirate
model: smollm2_135m
method: qlora
data:
  overlong: error
  eval_fraction: 0.1
train:
  epochs: 8
  batch_size: 8
  lr: 5e-4
eval:
  keep_best: false
