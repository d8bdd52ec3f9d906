"""A run's system prompt and template options. Release 0.1 did not store them, so for its runs they are recovered."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from finetune.config.schema import Config
from finetune.data.corpus import prompting_of, sources_of
from finetune.data.rows.scan import Leniency, Scanner
from finetune.data.rows.splits import HELD_OUT, UNNAMED
from finetune.data.sources import find_files
from finetune.data.tokens.chat import MARK, ChatFormat
from finetune.data.tokens.prompting import Prompting
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.errors import UsageError
from finetune.files import cache_folder, digest, file_digest
from finetune.run.folder import RunFolder
from finetune.stored import cached_record, write_record

# Enough to see whether the rows have tools or reasoning.
_ROWS_SAMPLED = 1000


def stored_prompting(folder: RunFolder) -> Prompting:
    record = folder.record()
    if record.prompting:
        return record.prompting
    config, content = folder.config(), record.identity["data.path (content)"]
    cached = cache_folder("prompting") / f"{digest(record.identity)}.json"
    if known := cached_record(cached, Prompting.model_validate):
        return known
    with suppress(UsageError, OSError):  # the data may be gone
        if found := _from_the_data(config, content):
            write_record(cached, found.model_dump())
            return found
    return Prompting(system=_from_held_out(folder, config) or config.data.usual_system)


def _from_the_data(config: Config, content: str) -> Prompting | None:
    """None unless the files are on this machine, and are those that were trained on."""
    sources, kind = sources_of(config)[: len(config.data.mix) or 1], config.traits.rows
    if any(source.path and not (Path(source.path).exists() or "*" in source.path) for source in sources):
        return None
    tallies = []
    for source, trained_on in zip(sources, content.split("+"), strict=False):
        files = find_files(source, lambda _: None, kind).files
        if digest([file_digest(file) for file in files]) != trained_on:
            return None
        leniency = Leniency(skips_bad_rows=True, skips_unread_text=False)
        scanner = Scanner(source, kind, leniency, ("train", *HELD_OUT, UNNAMED))
        tally = scanner.tally
        for _ in scanner.items(files):
            may_be_shared = len(tally.systems) == 1 and tally.systems[0]
            if tally.rows > _ROWS_SAMPLED and not may_be_shared:
                break
        tallies.append(tally)
    return prompting_of(config, tallies)


def _from_held_out(folder: RunFolder, config: Config) -> str | None:
    """The system prompt of the held-out examples, if the rows had their own and all of these have the same."""
    notes = " ".join(folder.summary().get("data", {}).get("notes", ()))
    if "a system prompt of its own" not in notes or not folder.model.is_dir():
        return None
    tokenizer = load_tokenizer(folder.model, config.model.trust_remote_code)
    frame = ChatFormat(tokenizer).prompt([{"role": role, "content": MARK} for role in ("system", "user")])
    before, after, _ = frame.split(MARK)
    texts = [tokenizer.decode(example.ids.tolist()) for example in folder.held_out()]
    systems = {text.removeprefix(before).partition(after)[0] if text.startswith(before) else None for text in texts}
    return systems.pop() if len(systems) == 1 and len(texts) > 1 and after.strip() else None
