"""Files whose records are not yet rows: wrapped lists, pandas' tables, SQuAD's articles and Label Studio's tasks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from finetune.config.schema import Source
from finetune.data.read.records import Malformed, Note, Record, Row, Unread, by_name, canonical, too_large
from finetune.data.rows.columns import named_paths
from finetune.data.rows.conversations import is_pair, role_of
from finetune.data.rows.headers import Known
from finetune.data.rows.splits import split_named

UNANNOTATED = "(no annotation)"
"""Marks a task that nobody has answered yet, which is no fault of the file."""

_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "samples", "dataset", "documents")
_PART_OF_A_ROW = re.compile(r"messages|conversation|chat|dialog(ue)?|(chat_)?history|contents|tools|functions|answers")


def holds_rows(source: Source, known: Known, before: list[str], key: str, first: dict[str, Any]) -> bool:
    """Whether a list inside a JSON object is the table, and not one row's turns or tools."""
    name = canonical(key)
    if known(before):  # the object is itself a row
        return False
    if name == canonical(source.subset or "") or split_named(key):
        return True
    is_named = any(canonical(path).partition(".")[0] == name for path in named_paths(source))
    if is_named or role_of(first) or _PART_OF_A_ROW.fullmatch(name) or (name == "conversations" and is_pair(first)):
        return False
    return name in _WRAPPERS or known(first) > 1 or bool({"messages", "conversations"} & first.keys())


def expand(rows: Iterator[Row], source: Source, known: Known, note: Note) -> Iterator[Row]:
    roots = {canonical(path).partition(".")[0] for path in named_paths(source) if "." in path}
    for row in rows:
        if not isinstance(row, (Record, Malformed)):
            yield row
        elif source.subset and row.table and canonical(row.table) != canonical(source.subset):
            continue
        elif isinstance(row, Malformed):
            yield row
        elif row.wraps is not None:
            yield from _other_lists(row.line, row.fields, known) if not source.subset else ()
            yield row
        elif row.may_be_table and (table := _pandas_table(row.fields, known)) is not None:
            note("it holds one table, whose rows are numbered in place of lines")
            yield from (Record(number, fields) for number, fields in enumerate(table, 1))
        elif row.must_be_table:
            raise too_large(row.line)
        elif "paragraphs" in row.fields and "paragraphs" not in roots and _is_squad(row.fields):
            yield from (row._replace(fields=fields) for fields in _squad_questions(row.fields))
        elif "annotations" in row.fields and not roots & {"data", "annotations"} and _is_task(row.fields):
            note("it is read as Label Studio's export, with each task's first annotation")
            yield row._replace(fields=_label_studio_task(row.fields))
        else:
            yield row


def _other_lists(line: int, fields: dict[str, Any], known: Known) -> Iterator[Unread]:
    """Beside the tables of a JSON file: the lists that may be rows too, and are not laid out like them."""
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _other_lists(line, value, known)
        elif isinstance(value, list) and any(isinstance(item, dict) and known(item) for item in value):
            yield Unread(
                line, len(value), f"the list {key!r} is laid out unlike the rest; data.subset names one to read"
            )


def _pandas_table(table: dict[str, Any], known: Known) -> list[dict[str, Any]] | None:
    """`to_json` and `to_dict`, by columns, by index, split, or as lists."""
    values = list(table.values())
    if values and all(isinstance(value, dict) and value for value in values):
        inner = list(dict.fromkeys(key for value in values for key in value))
        if all(map(str.isdigit, inner)) or (known(table) and all(len(value) == len(inner) > 1 for value in values)):
            return [_named(key) | {name: column.get(key) for name, column in table.items()} for key in inner]
        is_indexed = all(map(str.isdigit, table)) or (len(values) > 1 and all(map(known, values)) and not known(table))
        return [_named(key) | row for key, row in table.items()] if is_indexed else None
    if table.keys() == {"range", "majorDimension", "values"} and table["values"]:  # Google Sheets
        header, *rows = table["values"]
        return [by_name(list(zip_longest(map(str, header), row, fillvalue=""))) for row in rows]
    if not values or not all(isinstance(value, list) for value in values):
        return None
    if {"columns", "data"} <= table.keys() <= {"columns", "data", "index"}:
        names = list(map(str, table["columns"]))
        if not all(isinstance(row, list) and len(row) == len(names) for row in table["data"]):
            raise Malformed("a row of its data is not as long as its columns", "Export it again.")
        indexed: Iterator[tuple[Any, Any]] = zip_longest(table.get("index", []), table["data"], fillvalue=[])
        return [_named(str(key)) | by_name(list(zip(names, row, strict=False))) for key, row in indexed]
    is_one_row = any(isinstance(item, dict) for value in values for item in value[:1])
    if (
        is_one_row
        or len(set(map(len, values))) > 1
        or (len(values) == 1 and _PART_OF_A_ROW.fullmatch(next(iter(table))))
    ):
        return None
    return [dict(zip(table, row, strict=True)) for row in zip(*values, strict=True)]


def _named(index: str) -> dict[str, Any]:
    """An index of sentences, such as questions, is a column."""
    return {"row name": index} if " " in index else {}


def _is_squad(article: dict[str, Any]) -> bool:
    paragraphs = article["paragraphs"]
    return _are_objects(paragraphs) and all(_are_objects(paragraph.get("qas")) for paragraph in paragraphs)


def _squad_questions(article: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for paragraph in article.pop("paragraphs") or [{"qas": []}]:
        for question in paragraph.pop("qas") or [{"question": "", "answers": []}]:
            yield by_name([*article.items(), *paragraph.items(), *question.items()])


def _is_task(task: dict[str, Any]) -> bool:
    annotations = task["annotations"]
    is_listed = _are_objects(annotations) and all(_are_objects(each.get("result")) for each in annotations)
    return is_listed and isinstance(task.get("data"), dict)


def _label_studio_task(task: dict[str, Any]) -> dict[str, Any]:
    """The task's data, and a column for each control that was filled in. All else stays, to be reported."""
    columns = list(task.pop("data").items())
    annotation = next((each for each in task["annotations"] if each["result"] and not each.get("was_cancelled")), None)
    for result in annotation["result"] if annotation else ():
        value = result.get("value")
        if isinstance(value, dict) and result.get("from_name"):
            given = value.pop(next(iter(value))) if len(value) == 1 else result.pop("value")
            columns.append(
                (str(result.pop("from_name")), given[0] if isinstance(given, list) and len(given) == 1 else given)
            )
    return by_name([*task.items(), *columns]) | ({} if annotation else {UNANNOTATED: None})


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
