format: 1
method: lora
precision: fp32
hardware: cpu
model: {name: base}
lora: {r: 2}
data: {path: rows.csv, eval_fraction: 0.2}
train: {max_steps: 4, batch_size: 5, lr: 1e-2, keep_checkpoints: 1}
eval: {samples: 0}
