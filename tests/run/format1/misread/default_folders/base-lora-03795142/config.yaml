format: 1
description: ''
method: lora
objective: sft
precision: fp32
strategy: auto
hardware: cpu
cards: {}
miniature: false
model:
  name: base
  revision: null
  trust_remote_code: false
  chat_template: null
  new_tokens: []
  shape: null
lora:
  r: 2
  alpha: 32.0
  dropout: 0.0
  targets: []
  rslora: false
  dora: false
data:
  path: null
  text: null
  prompt: null
  prompt_template: null
  response: null
  messages: null
  chosen: null
  rejected: null
  label: null
  system: null
  encoding: null
  delimiter: null
  subset: null
  split: train
  mix:
  - path: misread/folder
    text: null
    prompt: null
    prompt_template: null
    response: null
    messages: null
    chosen: null
    rejected: null
    label: null
    system: null
    encoding: null
    delimiter: null
    subset: null
    split: train
    weight: 1.0
  - path: misread/lists.json
    text: null
    prompt: null
    prompt_template: null
    response: null
    messages: null
    chosen: null
    rejected: null
    label: null
    system: null
    encoding: null
    delimiter: null
    subset: null
    split: train
    weight: 1.0
  - path: misread/passages.csv
    text: null
    prompt: null
    prompt_template: null
    response: null
    messages: null
    chosen: null
    rejected: null
    label: null
    system: null
    encoding: null
    delimiter: null
    subset: null
    split: train
    weight: 1.0
  - path: misread/chats.jsonl
    text: null
    prompt: null
    prompt_template: null
    response: null
    messages: null
    chosen: null
    rejected: null
    label: null
    system: null
    encoding: null
    delimiter: null
    subset: null
    split: train
    weight: 1.0
  eval_path: null
  eval_split: test
  eval_fraction: 0.2
  max_length: auto
  overlong: truncate
  on_bad_row: error
train:
  epochs: 1.0
  max_steps: 4
  batch_size: 5
  lr: 0.01
  schedule: linear
  warmup: 0.03
  optimizer: adamw
  weight_decay: 0.0
  max_grad_norm: 1.0
  router_loss: 0.0
  seed: 0
  pack_tokens: auto
  recompute: auto
  offload_activations: auto
  share_prefix: true
  kernels: auto
  save_every: 2
  save_minutes: 15.0
  keep_checkpoints: 2
preference:
  beta: auto
  margin: 0.5
  sft_weight: 0.0
reward:
  functions: []
  weights: []
rollout:
  samples: 8
  max_tokens: 256
  temperature: 1.0
  kl: 0.0
eval:
  every: null
  per_epoch: null
  patience: null
  keep_best: false
  samples: 0
  metrics:
  - exact_match
track:
  tensorboard: false
  wandb: null
  mlflow: null
guards:
  skip:
  - answers_cut
  stall_minutes: 30.0
launch:
  processes: auto
  nodes: 1
  node_rank: null
  address: null
  port: 29500
  hostfile: null
slurm:
  partition: null
  account: null
  gpu_type: null
  options: []
  time: 04:00:00
  signal_seconds: auto
  container: null
