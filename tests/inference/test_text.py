"""Streamed text is the whole text, however it is cut into tokens."""

from hypothesis import given
from hypothesis import strategies as st

from finetune.inference.replies import TextStream
from finetune.model.sampling.generation import Completion
from finetune.model.weights.random_init import stand_in_tokenizer

TOKENIZER = stand_in_tokenizer()
TEXTS = st.text(st.sampled_from("ab é🙂\n"), min_size=1, max_size=12)


@given(TEXTS, st.lists(TEXTS.map(lambda text: text[:3]), max_size=1))
def test_a_stream_holds_back_half_a_character_and_half_a_stop(text, stops):
    ids, stream, pieces = TOKENIZER.encode(text, add_special_tokens=False), TextStream(TOKENIZER, stops=stops), []
    for count in range(1, len(ids) + 1):
        pieces += [] if stream.has_met_stop else [stream.read(Completion(ids[:count]), count == len(ids))]
    assert "".join(pieces) == (text.partition(stops[0])[0] if stops else text)
