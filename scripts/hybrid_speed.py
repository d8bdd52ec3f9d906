"""Write a random Qwen3.5 of about 100M parameters, with SmolLM2's tokenizer: python scripts/hybrid_speed.py FOLDER

scripts/compare_speed.py can then time it.
"""

import sys
from pathlib import Path

from finetune.common.hub import locate
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.model.families.structure import load_config, silence_libraries
from finetune.model.weights.random_init import write_random

SHAPE = {
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "text_config": {
        "hidden_size": 640,
        "intermediate_size": 1792,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "vision_config": {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 4, "out_hidden_size": 640},
}


if __name__ == "__main__":
    silence_libraries()
    tokenizer = load_tokenizer(locate("HuggingFaceTB/SmolLM2-135M-Instruct").folder)
    write_random(load_config(SHAPE), Path(sys.argv[1]), tokenizer)
