"""Upload an export to a Hub repository that is new or empty, and as public or private as was asked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from finetune.common.display import say
from finetune.common.errors import FinetuneError, UsageError
from finetune.common.files import redact
from finetune.exporters.result import Export

_IN_EVERY_REPOSITORY = {".gitattributes"}


def refuse_repository(repository: str, public: bool, kept: str = "") -> None:
    from huggingface_hub import HfApi

    hub = HfApi()
    with _explaining(f"The Hub could not be asked about {repository}.", kept):
        if not hub.repo_exists(repository):
            return
        files, is_public = set(hub.list_repo_files(repository)), not hub.repo_info(repository).private
    if held := sorted(files - _IN_EVERY_REPOSITORY):
        what = f"{repository} already holds files, and an export overwrites nothing."
        raise UsageError(what, f"Name a new repository, or delete that one first. {kept}".strip(), ", ".join(held[:5]))
    if is_public != public:
        fix = f"{'Add' if is_public else 'Remove'} --public, change the repository's settings, or name another. {kept}"
        raise UsageError(f"{repository} exists and is {'public' if is_public else 'private'}.", fix.strip())


def upload(result: Export, repository: str, public: bool, system: str | None) -> str:
    """Returns its address."""
    from huggingface_hub import CommitOperationAdd, HfApi

    lines = [f"Uploading to {repository}, which is {'public' if public else 'private'}:"]
    lines += [f"  {file.name}" for file in result.files]
    if system:
        lines.append(f"These files hold the system prompt, which is published with them: {system!r:.300}")
    say("\n".join(lines), stderr=True)
    hub, kept = HfApi(), f"The export itself is complete, in {result.path}."
    with _explaining(f"The upload to {repository} failed.", kept):
        url = hub.create_repo(repository, private=not public, exist_ok=True)
        refuse_repository(url.repo_id, public, kept)  # again: time has passed, and the name now has its owner
        additions = [CommitOperationAdd(file.name, file) for file in result.files]
        hub.create_commit(url.repo_id, additions, commit_message="Add the fine-tuned model")
    return str(url)


@contextmanager
def _explaining(what: str, kept: str) -> Iterator[None]:
    try:
        yield
    except FinetuneError:
        raise
    except Exception as error:  # its HTTP client's errors share no base with its own
        fix = f"Check the name and the network, and run `hf auth login` with a token that may write. {kept}"
        raise FinetuneError(what, fix.strip(), redact(str(error))[:300]) from None
