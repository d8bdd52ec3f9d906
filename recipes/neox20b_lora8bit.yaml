description: GPT-NeoX-20B, 8-bit LoRA in fp16, one whole replica on each of two A100s
recipe: opt125m_lora8bit
model: neox20b
hardware: 2xa100_40gb
data:
  overlong: error
train:
  lr: auto
