description: Gemma 4 E4B, QLoRA on one 24 GB card
recipe: llama31_8b_qlora_24gb
model: gemma4_e4b
data:
  overlong: error
