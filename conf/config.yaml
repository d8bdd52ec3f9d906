# Hydra's primary config. A model entry, a recipe and the overrides are layered on it, in that order.
# The default of each key stands beside its type, in finetune/config/schema.py.
defaults:
  - _self_

format: 1
