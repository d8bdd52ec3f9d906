description: Qwen3-8B, QLoRA on one 24 GB card
recipe: llama31_8b_qlora_24gb
model: qwen3_8b
data:
  overlong: error
