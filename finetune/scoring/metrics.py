"""`eval.metrics`: a whole set of answers to one score each, from 0 to 1."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from finetune.config.values import parse_scorer
from finetune.scoring.checks import CHECKS, check, exact_match
from finetune.scoring.functions import Answer, Scores, call, file_of, load_function
from finetune.scoring.modules import refuse_namesakes

_MOST_LABELS, _LONGEST_LABEL = 1000, 100
# Scripts that put no spaces between words are counted by the character.
_WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\p{L}\p{M}\p{N}--\p{Han}--\p{Hiragana}--\p{Katakana}--\p{Thai}]+"


class Measured(NamedTuple):
    score: float | None
    """None if it applies to no answer."""
    by_row: Scores


Metric = Callable[[Sequence[Answer]], Measured]


def load_metrics(names: Sequence[str]) -> dict[str, Metric]:
    """By the name that each is reported under. Runs the user's files."""

    def load(text: str) -> Metric:
        scorer = parse_scorer(text)
        if scorer.kind == "file":
            function = load_function(scorer)
            return lambda answers: _mean(call(function, scorer.name, answers))
        if text in CHECKS:
            return lambda answers: _mean([_checked(text, each) for each in answers])
        return {"f1": _f1, "rouge": _rouge, "chrf": _chrf}[text]

    refuse_namesakes([file_of(scorer) for scorer in map(parse_scorer, names) if scorer.kind == "file"])
    return {parse_scorer(text).name: load(text) for text in names}


def confusions(answers: Sequence[Answer], most: int) -> list[tuple[str, str, int]]:
    """The commonest pairs of a right and a wrong label. There are none unless the answers look like labels."""
    pairs = _pairs(answers)
    labels = {expected for expected, _ in pairs}
    if not labels or len(labels) > min(_MOST_LABELS, len(pairs) / 2) or max(map(len, labels)) > _LONGEST_LABEL:
        return []
    wrong = Counter(pair for pair in pairs if pair[0] != pair[1])
    return [(expected, found, count) for (expected, found), count in wrong.most_common(most)]


def _checked(name: str, answer: Answer) -> float | None:
    """Every row that has a right answer counts. One that is no number or expression must match exactly."""
    score = check(name, answer.reply, answer.question)
    return check("exact_match", answer.reply, answer.question) if score is None else score


def _mean(by_row: Scores) -> Measured:
    known = [score for score in by_row if score is not None]
    return Measured(statistics.fmean(known) if known else None, by_row)


def _pairs(answers: Sequence[Answer]) -> list[tuple[str, str]]:
    """The right answer and the one given. Of several right ones, the one that was given counts."""
    pairs = []
    for answer in answers:
        right, found = [text.strip() for text in answer.question.answers], answer.text.strip()
        if right:
            pairs.append((found if found in right else right[0], found))
    return pairs


def _each(answers: Sequence[Answer], score: Callable[[str, str], float | None]) -> Scores:
    """The best against any of the right answers."""
    return [max((score(each.text, right) or 0 for right in each.question.answers), default=None) for each in answers]


def _f1(answers: Sequence[Answer]) -> Measured:
    """Macro, over the labels that are right somewhere. An answer that is no label is a miss, and not a class."""
    from sklearn.metrics import f1_score

    pairs = _pairs(answers)
    numbers = {label: number for number, label in enumerate(dict.fromkeys(expected for expected, _ in pairs))}
    sides = [[numbers.get(pair[side], -1) for pair in pairs] for side in (0, 1)]
    score = float(f1_score(*sides, labels=list(numbers.values()), average="macro", zero_division=0)) if pairs else None
    return Measured(score, _each(answers, exact_match))


def _rouge(answers: Sequence[Answer]) -> Measured:
    """ROUGE-L's F-measure."""
    import regex
    from rouge_score.rouge_scorer import RougeScorer

    class Words:  # the library's own would drop every letter that English lacks
        def tokenize(self, text: str) -> list[str]:
            return list(regex.findall(_WORD, text.lower(), flags=regex.V1))

    scorer = RougeScorer(["rougeL"], tokenizer=Words())
    return _mean(_each(answers, lambda found, expected: float(scorer.score(expected, found)["rougeL"].fmeasure)))


def _chrf(answers: Sequence[Answer]) -> Measured:
    """Over the whole set, as sacreBLEU reports it."""
    from sacrebleu.metrics import CHRF

    chrf, scored = CHRF(), [each for each in answers if each.question.answer is not None]
    references: list[Any] = list(itertools.zip_longest(*(each.question.answers for each in scored)))
    whole = chrf.corpus_score([each.text for each in scored], references).score / 100 if scored else None
    return Measured(whole, _each(answers, lambda found, expected: chrf.sentence_score(found, [expected]).score / 100))
