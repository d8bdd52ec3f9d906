"""Which columns hold what: by their usual names or by the user's keys, and else the keys to suggest."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.common.errors import DataError, listing, suggest
from finetune.config.schema import Source
from finetune.data.read.records import canonical
from finetune.data.rows.conversations import is_pair, role_of
from finetune.data.rows.fields import Fields, spelling
from finetune.data.rows.headers import Known

_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "q", "questions", "user_prompt")
_CONTEXTS = ("input", "context", "inputs")
USUAL_PROMPTS = frozenset((*_PROMPTS, *_CONTEXTS))
CHOICES = ("choices", "options", "answer_choices")
# These follow a prompt, and are none by themselves.
SUPPORTS = ("passage", "paragraph", "article", "story", "contexts", "passages", *CHOICES)
REASONING = ("reasoning", "reasoning_content", "thinking", "thought", "chain_of_thought", "cot", "complex_cot")
# For a reward, these beat a conversation's last turn or a worked solution.
REFERENCES = ("ground_truth", "reward_model.ground_truth", "final_answer", "answer")
_RESPONSES = ("response", "completion", "answer", "output", "target", "assistant", "solution", "reply", "a", "answers")
CHOSEN: tuple[str, ...] = (
    "chosen",
    "chosen_response",
    "response_chosen",
    "accepted",
    "preferred",
    "preferred_output",
    "response_j",
)
CHOSEN += ("chosen_messages",)
REJECTED: tuple[str, ...] = ("rejected", "rejected_response", "response_rejected", "non_preferred_output", "response_k")
REJECTED += ("rejected_messages", "rejected_responses")
_TEXTS = ("text", "content", "document")
# With no column of answers, one of the first beside one of the second makes a classifier.
_CLASSIFIED = (*_TEXTS, "sentence", "utterance", "message", "review", "comment", "question", "query", "input")
LABELS = ("label", "category", "intent", "class", "sentiment", "topic", "label_text", "label_name")
_LONGEST_LABEL = 100
# Too vague to be chosen unasked, but good enough to order a suggestion.
_LIKELY_PROMPTS = (
    *_PROMPTS,
    *_CONTEXTS,
    *_TEXTS,
    *_MESSAGES,
    "article",
    "sentence",
    "review",
    "body",
    "message",
    "src",
)
_LIKELY_RESPONSES = (
    *_RESPONSES,
    "outputs",
    "ideal",
    "choices",
    "chosen",
    "label",
    "category",
    "class",
    "sentiment",
    "intent",
    "summary",
    "tgt",
)
_METADATA = re.compile(
    r"(.*_)?(id|idx|index|url|source|meta|metadata|date|timestamp|language|lang)|#|no|_index_.*|unnamed:_\d+|.*_\(repeated\)"
)
PLACEHOLDER = re.compile(r"\{([^\W\d][\w .-]*)\}")


@dataclass(frozen=True)
class Columns:
    text: str | None = None
    messages: str | None = None
    prompts: tuple[str, ...] = ()
    """Joined by blank lines. Every row has the first."""
    late: tuple[str, ...] = ()
    """The usual names for a prompt and its context, in order. Any row may bring one, however far down."""
    template: str | None = None
    placeholders: frozenset[str] = frozenset()
    response: str | None = None
    """For pairs, the chosen answer."""
    rejected: str | None = None
    label: str | None = None
    system: str | None = None
    reference: str | None = None
    """For a reward: the right answer, where the row has it apart from any response."""
    images: tuple[str, ...] = ()
    folder: Path = Path()
    """Where the images' paths start."""
    ignores_images: bool = False

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompts or self.template or self.is_only_images)

    @property
    def is_only_images(self) -> bool:
        return bool(self.images) and not (self.prompts or self.template or self.messages or self.text)

    @cached_property
    def named(self) -> frozenset[str]:
        given: tuple[str | None, ...] = (
            self.text,
            self.messages,
            self.response,
            self.rejected,
            self.label,
            self.system,
            self.reference,
        )
        given += (*self.prompts, *self.placeholders, *self.images)
        return frozenset(canonical(name) for name in given if name)

    def describe(self) -> str:
        judged = f", rejected ones from {self.rejected!r}" if self.rejected else ""
        judged += f", right answers from {self.reference!r}" if self.reference else ""
        return self._describe_example() + judged + (f", labels from {self.label!r}" if self.label else "")

    def describe_prompt(self) -> str:
        return (self if self.rejected else replace(self, response=None))._describe_example()

    def _describe_example(self) -> str:
        images = f"images from {' and '.join(map(repr, self.images))}"
        if self.is_only_images:
            return images + (f", answers from {self.response!r}" if self.response else "")
        return f"{images}, {self._describe_text()}" if self.images else self._describe_text()

    def _describe_text(self) -> str:
        if self.rejected and not (self.prompts or self.template):
            return f"prompts with their answers from {self.response!r}"
        if self.text or self.messages:
            return f"text from {self.text!r}" if self.text else f"conversations from {self.messages!r}"
        prompt = "the template" if self.template else " and ".join(map(repr, self.prompts))
        described = f"prompts from {prompt}" + (f", answers from {self.response!r}" if self.response else "")
        if literal := [name for name in PLACEHOLDER.findall(self.template or "") if name not in self.placeholders]:
            described += f"; {{{literal[0]}}} names no column, and stays text"
        return described


class PlainText(DataError):
    """The file has no place for a system prompt."""


def named_paths(source: Source) -> list[str]:
    given = [name for name in (source.text, source.messages, source.prompt, source.response) if name]
    given += [name for name in (source.chosen, source.rejected, source.label, source.system_column) if name]
    given += [source.images, *source.images.split("+")] if source.images else []
    return [*given, *(source.prompt or "").split("+"), *PLACEHOLDER.findall(source.prompt_template or "")]


def known_names(source: Source) -> Known:
    names = {canonical(name) for path in named_paths(source) if path for name in (path, path.partition(".")[0])}
    names |= {"image", "images"}
    if not source.names_columns:
        names |= {*_MESSAGES, *_PROMPTS, *_CONTEXTS, *_TEXTS, "contents"}
    if not (source.response or source.text or source.messages):
        names |= {*_RESPONSES, *CHOSEN, *REJECTED}
    return lambda cells: sum(len(cell) < 200 and canonical(cell) in names for cell in cells)


def recognise(
    rows: Sequence[dict[str, Any]], source: Source, file: str, needs_answers: bool = True, has_images: bool = False
) -> Columns:
    """From a file's first rows, which are given without their columns of images."""
    found = {canonical(name): name for row in rows for name in row}

    def exists(path: str) -> bool:
        return canonical(path) in found or ("." in path and any(path in Fields(row) for row in rows))

    def named(key: str, path: str) -> str:
        if not exists(path):
            choices = _paths(rows) if "." in path else found.values()
            raise DataError(f"{file} has no column {path!r}, which data.{key} names.", suggest(path, choices))
        return path

    def usual(key: str, names: Sequence[str], *taken: str | None, more: str = "") -> str | None:
        matches = [found[name] for name in names if name in found and name not in map(canonical, filter(None, taken))]
        if len(matches) > 1 and key == "response" and not needs_answers:
            return found.get("answer")  # beside a worked solution, that is the result
        if len(matches) > 1:
            options = " or ".join(f"data.{key}={shlex.quote(name + more)}" for name in matches)
            raise DataError(f"{file} has several columns that could be the {key}.", f"Add {options}.")
        return next(iter(matches), None)

    if source.text:
        return Columns(text=named("text", source.text))
    if source.messages:
        return Columns(messages=named("messages", source.messages))
    if not source.names_columns:
        has_turns = {name for name in ("contents", *_MESSAGES) if _holds_turns(rows, found.get(name))}
        could_be_pairs = any(name in found for name in _RESPONSES) and not has_turns
        if not could_be_pairs and (messages := usual("messages", sorted(has_turns) or _MESSAGES)):
            if _ends_unanswered(rows, messages) and (response := usual("response", _RESPONSES)):
                return Columns(prompts=(messages,), response=response)
            return Columns(messages=messages)
        if needs_answers and {"a", "b", "answer"} <= found.keys() and (question := usual("prompt", _PROMPTS)):
            options = "".join(
                f" {name}) {{{name}}}" for key, name in found.items() if len(key) == 1 and name != question
            )
            keys = f"data.prompt_template={shlex.quote(f'{{{question}}}{options}')} data.response={found['answer']}"
            raise DataError(f"{file} seems to hold questions with options.", f"Add {keys}.")

    parts = [source.prompt] if source.prompt and exists(source.prompt) else (source.prompt or "").split("+")
    optional = [part for part in parts[1:] if part.endswith("?") and not exists(part)]
    parts = [part.removesuffix("?") if part in optional else part for part in parts]
    prompts = tuple(
        named("prompt", part) for part in parts if source.prompt and (exists(part) or f"{part}?" not in optional)
    )
    late: tuple[str, ...] = tuple(parts) if optional else ()
    response = named("response", source.response) if source.response else usual("response", _RESPONSES, *prompts)
    # A dotted name that leads nowhere may be the user's own text, as in a code sample.
    wanted = [
        name
        for name in PLACEHOLDER.findall(source.prompt_template or "")
        if exists(name.partition(".")[0]) or exists(name) or "." not in name
    ]
    placeholders = frozenset(named("prompt_template", name) for name in wanted)
    has_enough, answers = response or not needs_answers, canonical(response or "")
    if has_enough and not prompts and not source.prompt_template:
        contexts = [found[name] for name in _CONTEXTS if name in found and name != answers]
        prompt = usual("prompt", _PROMPTS, response, more="".join(f"+{name}" for name in contexts))
        if not (prompt or contexts) and answers == "target" and sum(not _METADATA.fullmatch(key) for key in found) == 1:
            prompt = found.get("source")
        supports = [name for name in SUPPORTS if name != answers] if prompt or contexts else []
        prompts = tuple(filter(None, (prompt, *contexts, *map(found.get, supports))))
        late = tuple(name for name in (*([prompt] if prompt else _PROMPTS), *_CONTEXTS, *supports) if name != answers)
    if has_enough and (prompts or source.prompt_template):
        return Columns(None, None, prompts, late, source.prompt_template, placeholders, response)
    if has_images:
        around = Columns(prompts=prompts, template=source.prompt_template, placeholders=placeholders, response=response)
        return _beside_images(rows, found, source, file, around, needs_answers)
    if not needs_answers and (text := usual("text", _TEXTS, response)):
        return Columns(prompts=(text,), response=response) if response or source.system else Columns(text=text)

    if columns_of_classifier := _of_classifier(rows, found, source, prompts):
        return replace(columns_of_classifier, placeholders=placeholders)

    content = [name for key, name in found.items() if not _METADATA.fullmatch(key)]
    if len(content) == 1 and not source.names_columns and not _has_a_source_text(rows, found, content[0]):
        if _holds_turns(rows, content[0]):
            return Columns(messages=content[0])
        if not any(isinstance(row.get(content[0]), dict | list) for row in rows):
            if source.system:
                fix = "Set data.system=null."
                raise PlainText(f"data.system needs conversations, and {file} holds plain text.", fix)
            return Columns(text=content[0])
    columns = listing([repr(name[:60]) for name in found.values()])
    what = f"It is not clear which columns of {file} {'to learn from' if needs_answers else 'hold the prompts'}."
    raise DataError(what, _advice(rows, source, needs_answers), f"its columns are {columns}")


def _beside_images(
    rows: Sequence[dict[str, Any]],
    found: dict[str, str],
    source: Source,
    file: str,
    columns: Columns,
    needs_answers: bool,
) -> Columns:
    """An image is a prompt by itself, so a lone column beside it holds the answers, whatever its name."""
    if classifier := _of_classifier(rows, found, source, columns.prompts):
        return replace(classifier, placeholders=columns.placeholders)
    if columns.response:
        return columns
    unused = {key: name for key, name in found.items() if key not in columns.named and not _METADATA.fullmatch(key)}
    questions = [unused.pop(key) for key in (*_PROMPTS, *_CONTEXTS) if key in unused]
    if not (columns.prompts or columns.template):
        columns = replace(columns, prompts=tuple(questions))
    answers = _label_among(unused) or (next(iter(unused)) if len(unused) == 1 else None)
    if answers:
        return replace(columns, response=unused[answers])
    if not needs_answers:
        return columns
    if not unused:
        fix = "Add a column of answers, or sort the images into folders that are named after their labels."
        raise DataError(f"{file} has images, and no answers to them.", fix)
    options = " or ".join(f"data.response={shlex.quote(name)}" for name in list(unused.values())[:5])
    fix = f"Add {options}. data.prompt names a column of questions."
    raise DataError(f"It is not clear which column of {file} holds the answers to its images.", fix)


def _of_classifier(
    rows: Sequence[dict[str, Any]], found: dict[str, str], source: Source, prompts: tuple[str, ...]
) -> Columns | None:
    """For a file with no usual column of answers: a text, and a short single value that says its class."""
    label = _label_among([canonical(source.response)] if source.response else found)
    if label is None or (found.keys() & set(_RESPONSES) and not source.response):
        return None
    values = [row.get(found[label]) for row in rows]
    are_short = 2 * sum(len(str(value)) <= _LONGEST_LABEL for value in values) > len(values)
    if not are_short or any(isinstance(value, dict | list) for value in values) or label in map(canonical, prompts):
        return None
    if source.prompt or source.prompt_template:
        return Columns(prompts=prompts, template=source.prompt_template, response=found[label])
    text = classified_column(found)
    return Columns(prompts=(found[text],), response=found[label]) if text else None


def classified_column(names: Collection[str]) -> str | None:
    """Of a classifier's columns, by their canonical names: the one that holds the text, if that is clear."""
    texts = [name for name in _CLASSIFIED if name in names]
    others = {"prompt", "instruction", "problem", *_MESSAGES, *_RESPONSES}
    return texts[0] if len(texts) == 1 and others.isdisjoint(names) and set(LABELS) & set(names) else None


def _label_among(names: Collection[str]) -> str | None:
    labels = [name for name in LABELS if name in names]
    if labels in (["label", "label_text"], ["label", "label_name"]):  # a number, and the same in words
        return labels[1]
    return labels[0] if len(labels) == 1 else None


def _has_a_source_text(rows: Sequence[dict[str, Any]], found: dict[str, str], other: str) -> bool:
    """Whether `source` holds what the other column answers or translates, and not where it came from."""
    if "source" not in found or canonical(other) in (*_TEXTS, *_MESSAGES):
        return False
    values = {str(row.get(found["source"])) for row in rows}
    return canonical(other) in _LIKELY_RESPONSES or 2 * sum(" " in value for value in values) > len(rows)


def has_prompt(rows: Sequence[dict[str, Any]]) -> bool:
    return any(canonical(name) in USUAL_PROMPTS for row in rows for name in row)


def has_response(rows: Sequence[dict[str, Any]]) -> bool:
    return any(canonical(name) in _RESPONSES for row in rows for name in row)


def unanswered_turns(rows: Sequence[dict[str, Any]]) -> str | None:
    """The column of turns that a pair's answers follow, as in ShareGPT's form and OpenAI's."""
    if "input.messages" in Fields(rows[0]):
        return "input.messages"
    columns = (name for name in rows[0] if canonical(name) in _MESSAGES and _holds_turns(rows, name))
    return next((name for name in columns if _ends_unanswered(rows, name) or not has_prompt(rows)), None)


def _holds_turns(rows: Sequence[dict[str, Any]], name: str | None) -> bool:
    is_usual = canonical(name or "") in (*_MESSAGES, "history", "chat_history")  # elsewhere, bare pairs may be a table

    def are_turns(value: Any) -> bool:
        if isinstance(value, str):
            return (
                re.match(r"""\s*\[\s*(\{.{0,20000}?["'](role|from|author|human|user)["']\s*:|\[\s*["'])""", value, re.S)
                is not None
            )
        return isinstance(value, list) and any(
            role_of(turn) or (is_pair(turn) and (is_usual or isinstance(turn, dict))) for turn in value[:2]
        )

    return name is not None and any(are_turns(row.get(name)) for row in rows)


def _ends_unanswered(rows: Sequence[dict[str, Any]], name: str) -> bool:
    return all(isinstance(row.get(name), list) and row[name] and role_of(row[name][-1]) == "user" for row in rows)


def _advice(rows: Sequence[dict[str, Any]], source: Source, needs_answers: bool) -> str:
    """Keys that give the right result as they stand, as far as names and values can tell."""
    if any(len(name) > 40 or name.endswith(("?", ".", "!")) for name in rows[0]):
        return "Its first row seems to be data. Add a header row, such as question,answer, or set data.delimiter."
    if all(map(role_of, rows)):
        return 'Each row is one turn. Gather the turns of each conversation into one row: {"messages": [TURN, …]}.'
    flat = [dict(_leaves(row)) for row in rows]
    paths = [path for path in _paths(rows) if not _METADATA.fullmatch(spelling(path.rpartition(".")[2]))]
    paths = [path for path in paths if path != "rejected"]
    if len(paths) == 1:
        paths = [name for name in rows[0] if canonical(name) == "source"] + paths
    chats = [path for path in paths if _holds_turns(flat, path)]
    unanswered = [path for path in chats if _ends_unanswered(flat, path) or path.endswith("history")]
    if whole := [path for path in chats if path not in unanswered]:
        return f"Add data.messages={shlex.quote('chosen' if 'chosen' in whole else whole[0])}."
    paths = [path for path in paths if not path.endswith("history")]

    def likeliest(names: Sequence[str], among: list[str]) -> str | None:
        by_word = {word: path for path in reversed(among) for word in map(spelling, path.split("."))}
        return next((by_word[name] for name in names if name in by_word), None)

    values = {path: [str(row[path]) for row in flat if path in row] for path in paths[:50]}
    labels = [path for path, seen in values.items() if 2 * len(set(seen)) <= len(seen) and max(map(len, seen)) < 60]
    # A column of different whole numbers most likely counts the rows, so it is the last guess for either part.
    counters = [path for path, seen in values.items() if path not in labels and all(map(str.isdecimal, seen))]
    paths = sorted(paths, key=counters.__contains__)
    response = source.response or likeliest(_LIKELY_RESPONSES, paths)
    others = [path for path in paths if path != response]
    prompt = source.prompt or next((path for path in unanswered if path in paths), None)
    prompt = prompt or likeliest(_LIKELY_PROMPTS, others) or next((path for path in others if path not in labels), None)
    prompt = prompt or next(iter(others), "PROMPT_COLUMN")
    response = response or next((path for path in paths if path != prompt), "ANSWER_COLUMN")
    contexts = [path for path in others if canonical(path) in _CONTEXTS and path != prompt and not source.prompt]
    plain = (
        "" if source.names_columns or source.system or chats else f", or data.text={shlex.quote(prompt)} for plain text"
    )
    keys = f"data.prompt={shlex.quote('+'.join([prompt, *contexts]))}"
    keys += f" data.response={shlex.quote(response)} to learn answers" * needs_answers
    return f"Add {keys}{plain}. If these are not column names, add a header row or set data.delimiter."


def _paths(rows: Sequence[dict[str, Any]]) -> list[str]:
    """The shallowest first."""
    return sorted(dict.fromkeys(path for row in rows for path, _ in _leaves(row)), key=lambda path: path.count("."))


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The values that a key could name. Of a list that is no conversation, only the first item is followed."""
    if isinstance(value, dict) and value and not (path and role_of(value)):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and not (role_of(value[0]) or is_pair(value[0])):
        yield from _leaves(value[0], f"{path}.0")
    elif path:
        yield path, value
