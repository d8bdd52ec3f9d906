import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.examples import Example
from finetune.data.packs import Packing, deal, pack_all


def example(prefix, prompt, answer):
    ids = np.array([*prefix, 1, *prompt, *answer])
    return Example(ids, np.arange(len(ids)) >= len(ids) - len(answer))


tokens = st.lists(st.integers(2, 9), min_size=1, max_size=20)
examples = st.lists(
    st.builds(example, st.sampled_from([[], [5] * 12, [5] * 300, [6] * 300]), tokens, tokens), min_size=1, max_size=9
)


def predictions(pack):
    """Each target, with all the tokens that it is predicted from."""
    starts = np.cumsum([pack.prefix, *pack.lengths])
    for place, target in zip(pack.predicting, pack.targets, strict=True):
        start = starts[np.searchsorted(starts, place, "right") - 1]
        context = [*pack.ids[: pack.prefix], *pack.ids[start : place + 1]]
        assert pack.positions[place] == len(context) - 1
        yield (*context, target)


@given(examples, st.integers(1, 3), st.integers(1, 700), st.booleans(), st.booleans())
def test_every_supervised_token_is_predicted_once_from_its_own_context(examples, ranks, size, together, share):
    packs = [pack for rank in deal(examples, ranks, Packing(size, together, share)) for pack in rank]
    expected = [tuple(each.ids[: place + 1]) for each in examples for place in np.flatnonzero(each.supervised)]
    assert sorted(found for pack in packs for found in predictions(pack)) == sorted(expected)
    assert all(len(pack.lengths) == 1 or (together and len(pack.ids) <= size) for pack in packs)


def test_each_of_several_system_prompts_is_computed_once():
    mixed = [example([prompt] * 300, [index], [9]) for index in range(2, 6) for prompt in (5, 6)]
    assert [(pack.prefix, len(pack.ids)) for pack in pack_all(mixed, Packing(2048))] == [(301, 305), (301, 305)]


def test_ranks_get_equal_work_not_equal_counts():
    shares = deal([example([], [2] * length, [9]) for length in (10, 90, 20, 30, 30)], 2, Packing(2048))
    assert [len(pack.lengths) for (pack,) in shares] == [1, 4]
