description: Qwen3.5-9B, QLoRA on one 24 GB card
recipe: llama31_8b_qlora_24gb
model: qwen35_9b
data:
  overlong: error
