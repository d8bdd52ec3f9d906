from typing import NamedTuple

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.examples import Example, Media
from finetune.data.packs import Packing, pack_all, shard


class Row(NamedTuple):
    sequences: list[Example]


def example(prefix, prompt, answer):
    ids = np.array([*prefix, 1, *prompt, *answer])
    return Example(ids, np.arange(len(ids)) >= len(ids) - len(answer))


def row(prefix, prompt, answers):
    return Row([example(prefix, prompt, answer) for answer in answers])


tokens = st.lists(st.integers(2, 9), min_size=1, max_size=20)
prefixes = st.sampled_from([[], [5] * 12, [5] * 300, [6] * 300])
alike = st.builds(row, prefixes, tokens, st.lists(tokens, min_size=1, max_size=3))
unlike = st.builds(Row, st.lists(st.builds(example, prefixes, tokens, tokens), min_size=2, max_size=2))


def predictions(pack):
    """Each target, with all the tokens that it is predicted from."""
    for place, target in zip(pack.predicting, pack.targets, strict=True):
        (own,) = (segment for segment in pack.segments if segment.start <= place < segment.end)
        context = [token for part in own.path for token in pack.ids[part.start : min(part.end, place + 1)]]
        assert pack.positions[place] == len(context) - 1
        yield (*context, target)


@given(
    st.lists(alike | unlike, min_size=1, max_size=9),
    st.integers(1, 3),
    st.integers(1, 700),
    st.booleans(),
    st.booleans(),
)
def test_each_row_is_in_one_pack_whose_targets_follow_its_rows_in_their_own_context(rows, ranks, size, together, share):
    packs = [pack for rank in shard(rows, ranks, Packing(size, together, share)) for pack in rank]
    assert sorted(id(each) for pack in packs for each in pack.rows) == sorted(map(id, rows))
    for pack in packs:
        sequences = [sequence for each in pack.rows for sequence in each.sequences]
        expected = [tuple(each.ids[: place + 1]) for each in sequences for place in np.flatnonzero(each.supervised)]
        assert list(predictions(pack)) == expected
        assert len(pack.rows) == 1 or (together and len(pack.ids) <= size)


def test_each_of_several_system_prompts_is_computed_once():
    mixed = [example([prompt] * 300, [index], [9]) for index in range(2, 6) for prompt in (5, 6)]
    assert [(pack.segments[0].length, len(pack.ids)) for pack in pack_all(mixed, Packing(2048))] == [(301, 305)] * 2


def test_a_system_prompt_has_prompts_under_it_and_each_of_those_its_answers():
    (pack,) = pack_all([row([5] * 29, [prompt] * 11, [[7] * 4, [8] * 2]) for prompt in (2, 3)], Packing(2048))
    paths = [[part.length for part in segment.path] for segment in pack.segments]
    assert paths == [[30], *[[30, 10], [30, 10, 4], [30, 10, 2]] * 2]


def test_ranks_get_equal_work_not_equal_counts():
    shares = shard([example([], [2] * length, [9]) for length in (10, 90, 20, 30, 30)], 2, Packing(2048))
    assert [len(pack.rows) for (pack,) in shares] == [1, 4]


def test_equal_tokens_with_other_images_are_not_shared():
    ids, supervised = np.arange(40), np.arange(40) >= 35

    def with_image(digest):
        return Example(ids, supervised, media=(Media(start=10, length=16, digest=digest),))

    def tokens(*rows):
        (pack,) = pack_all(rows, Packing(1000))
        return len(pack.ids)

    cat, same_cat, dog = map(with_image, ("cat", "cat", "dog"))
    assert cat.key == same_cat.key != dog.key
    assert (tokens(cat, same_cat), tokens(cat, dog)) == (2 * 39 - 34, 2 * 39 - 10)
