"""The guards on the data: whatever would be lost, misread or learned wrongly."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from finetune.common.findings import Finding
from finetune.config.schema import Config
from finetune.data.examples import Corpus, Examples
from finetune.data.report import DataReport, Reading
from finetune.data.rows.tally import MOST_LOST, total
from finetune.data.tokens.cache import Lengths
from finetune.data.tokens.tokenizer import Vocabulary

_ODD_ROWS = 0.01
_ENOUGH_PAIRS, _NEARLY_ALWAYS = 20, 0.85


def check_data(
    config: Config,
    corpus: Corpus,
    report: DataReport,
    readings: list[Reading],
    vocabulary: Vocabulary,
    lengths: Lengths,
) -> Iterator[Finding]:
    """Each source is judged by itself, the held-out one too."""
    yield from _preference_findings(corpus.everything(), readings)
    for reading in readings:
        yield from _misread(reading, vocabulary)
        yield from _lost_text(reading)
        yield from _left_out(reading)
    yield from _overlong(config, readings, lengths)
    yield from _warnings(report, readings, vocabulary)


def room_for(longest: int, context: int | None) -> str:
    if context is None or longest <= context:
        return f"Set data.max_length={longest}, which holds them all."
    return f"The longest has {longest:,} tokens, and the model reads {context:,}. Split or remove what is longer."


def _misread(reading: Reading, vocabulary: Vocabulary) -> Iterator[Finding]:
    tally = reading.tally
    if total(tally.doubts) > MOST_LOST * tally.rows:
        where, _, fix = reading.doubts()[0].partition("\n")
        fix += " If the file is read rightly, add guards.skip=misread."
        yield Finding("misread", f"{where}.", f"this concerns {total(tally.doubts):,} lines", fix)
    if tally.documents and tally.conversations > tally.templated:
        what = "A file of plain text lies among the questions and answers, and would be learned too."
        fix = "Move it away, or name the others with a glob. To learn both, list them in data.mix."
        yield Finding("misread", what, "\n".join(reading.describe(tally.documents)), fix)
    for what, evidence, fix in tally.lacking:
        yield Finding("unused_columns", what, evidence, fix)
    # A base model has no template of its own, and learns a text as it is.
    if total(tally.foreign_templates) > MOST_LOST * tally.rows and (tally.conversations or vocabulary.was_chat_model):
        yield Finding(
            "foreign_template",
            "The rows are written in another chat template than this model's, which would be learned as text.",
            "\n".join(reading.describe(tally.foreign_templates)),
            "Store the questions and answers without it. If it is meant as text, add guards.skip=foreign_template.",
        )


def _lost_text(reading: Reading) -> Iterator[Finding]:
    if found := reading.describe(reading.tally.unread_text):
        yield Finding(
            "unread_fields",
            "Turns hold text in fields that are not read, so the model would learn from less than the rows say.",
            "\n".join(found),
            "If the text belongs to the turn, name its field content or reasoning_content. "
            "To train without it, add guards.skip=unread_fields.",
        )
    left_out = reading.tally.left_out_by_template
    # A detail of a tool's schema is missing at inference too, so a few such rows are only counted.
    is_minor = all("within tools" in kind for kind in left_out) and total(left_out) <= MOST_LOST * reading.tally.rows
    if found := reading.describe(left_out):
        yield Finding(
            "template",
            "The chat template leaves out a part of the rows, so the model would never read it.",
            "\n".join(found),
            "Write it into the text of a user's turn, or choose another model.chat_template. "
            "To train without it, add guards.skip=template.",
            fatal=not is_minor,
        )
    if found := reading.describe(reading.tally.lost_characters):
        yield Finding(
            "lost_characters",
            "The model's tokenizer cannot hold some characters, so the model would never read or write them.",
            "\n".join(found),
            "Remove them, add them as model.new_tokens, or choose a model that knows this script. "
            "To train without them, add guards.skip=lost_characters.",
        )


def _left_out(reading: Reading) -> Iterator[Finding]:
    tally = reading.tally
    rows = total(tally.dropped_unasked)
    if rows and total(tally.dropped) == tally.rows:
        return  # no key would help, and the caller says so
    if rows > MOST_LOST * tally.rows:
        share = f"{rows:,} of the {tally.rows:,} rows"
    elif tally.lost_text > MOST_LOST * tally.text:
        share = f"{tally.lost_text / tally.text:.0%} of the answers' text"
    else:
        return
    evidence = "\n".join(reading.describe(tally.dropped_unasked) or reading.describe(tally.remarks))
    fix = "Mend those rows. To train without them, add guards.skip=left_out."
    yield Finding("left_out", f"{share} in {reading.files[0].name} would be left out.", evidence, fix)


def _overlong(config: Config, readings: list[Reading], lengths: Lengths) -> Iterator[Finding]:
    tallies = [reading.tally for reading in readings]
    cut_rows, longest = sum(tally.cut_rows for tally in tallies), max(tally.longest for tally in tallies)
    if not cut_rows:
        return
    lost, answers = sum(tally.lost_tokens for tally in tallies), sum(tally.answer_tokens for tally in tallies)
    evidence = f"{cut_rows:,} of {sum(tally.rows for tally in tallies):,} rows are longer"
    if answers:
        evidence += f", and {lost / answers:.0%} of the answer tokens would be lost"
    fix = room_for(longest, lengths.context)
    # No length holds a row that is beyond the context, so the odd one is left out and counted.
    are_few = all(each.cut_rows <= _ODD_ROWS * each.rows and each.cut_text <= MOST_LOST * each.text for each in tallies)
    if config.data.overlong == "error" and not (are_few and config.data.max_length == "auto"):
        places = (reading.describe(reading.tally.truncated | reading.tally.dropped) for reading in readings)
        evidence = "\n".join([evidence, *(text for each in places for text in each if "data.max_length" in text)])
        fix += " Or add data.overlong=drop to leave them out, or data.overlong=truncate to cut their ends."
        yield Finding("answers_cut", f"Some rows do not fit into data.max_length={lengths.most}.", evidence, fix)
    elif lost > answers / 4:
        what = f"data.max_length={lengths.most} cuts away much of the answers."
        yield Finding("answers_cut", what, evidence, fix, fatal=False)


def _preference_findings(examples: Examples, readings: list[Reading]) -> Iterator[Finding]:
    for what, fix in filter(None, (reading.tally.other_objective for reading in readings)):
        yield Finding("objective", what, "objective=sft learns every answer that it is given, and no other", fix)
    chosen, labels = examples.column("chosen"), examples.column("label")
    rejected = examples.column("length") - chosen
    if (
        len(examples) >= _ENOUGH_PAIRS
        and chosen.all()
        and (share := float((chosen > rejected).mean())) >= _NEARLY_ALWAYS
    ):
        what = "The longer answer is nearly always the chosen one, so the model may learn only to write more."
        fix = "Add pairs in which the shorter answer wins, or set objective=simpo, which averages over tokens."
        yield Finding("one_sided", what, f"it is in {share:.0%} of {len(examples):,} pairs", fix, False)
    if len(labels) and 0 <= labels.min() == labels.max():
        what = f"Every answer is labelled as {'good' if labels[0] else 'bad'}."
        yield Finding("one_sided", what, f"all {len(labels):,} of them", "Add answers of the other kind.", False)


def _warnings(report: DataReport, readings: list[Reading], vocabulary: Vocabulary) -> Iterator[Finding]:
    transcripts = sum(reading.tally.transcripts for reading in readings)
    templated = sum(reading.tally.templated for reading in readings)
    if found := [text for reading in readings for text in reading.describe(reading.tally.control_tokens)]:
        tokens = ",".join(dict.fromkeys(token for reading in readings for token in reading.tally.control_tokens))
        what = "Cells spell out control tokens, which are learned as plain text."
        fix = f"If they are meant as tokens, add data.control_tokens={shlex.quote(tokens)}."
        yield Finding("control_tokens", what, "\n".join(found), fix, False)
    if report.duplicates > report.examples / 10:
        evidence = f"{report.duplicates:,} of {report.examples:,}"
        yield Finding("duplicates", "Many examples repeat another.", evidence, "Remove them unless it is meant.", False)
    if report.overlap:
        evidence = f"{report.overlap:,} of {report.eval_examples:,} held-out prompts"
        fix = "Remove them from one side, or evaluation will flatter the model."
        yield Finding("overlap", "Held-out prompts are also trained on.", evidence, fix, False)
    if transcripts and vocabulary.was_chat_model:
        what = "This is an instruct model, but the transcripts are scored as plain text, without its chat template."
        fix = "To use the template, store each as a list of turns, or give the data a `prompt` column."
        yield Finding("text_on_chat_model", what, f"{transcripts:,} pairs", fix, False)
    elif report.kind == "text" and vocabulary.was_chat_model and 2 * templated <= report.examples:
        yield Finding(
            "text_on_chat_model",
            "This is an instruct model, but plain text is trained, and later continued, without its chat template.",
            "every token is supervised, and nothing is marked as a question or an answer",
            "To teach answers, give the data a `question` and an `answer` column.",
            False,
        )
