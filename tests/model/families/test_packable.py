import pytest

from finetune.model.read_facts import read_facts

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64, "pad_token_id": 0}
LATE_WINDOW = {"layer_types": ["full_attention", "sliding_attention"], "use_sliding_window": True, "sliding_window": 8}


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"model_type": "mistral", "sliding_window": 8}, None),
        ({"model_type": "qwen2"} | LATE_WINDOW, None),
        ({"model_type": "phimoe", "sliding_window": 8}, "a sliding window that lives in the mask"),
        ({"model_type": "mpt"}, "ALiBi"),
        ({"model_type": "jamba", "num_key_value_heads": 2}, "this model's kind of recurrent layer"),
        ({"model_type": "minimax", "num_key_value_heads": 2}, "this model's kind of recurrent layer"),
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        ({"model_type": "falcon"}, "this model's attention, which cannot be replaced"),
    ],
)
def test_what_packing_lacks_is_named(shape, reason):
    facts = read_facts(SMALL | shape)
    assert (facts.unpackable, facts.layers) == (reason, 2)
