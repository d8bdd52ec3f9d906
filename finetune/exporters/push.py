"""Upload an export to a Hub repository that is new or empty, and as public or private as was asked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from finetune.errors import FinetuneError, UsageError
from finetune.exporters.result import Export
from finetune.files import redact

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


def upload(result: Export, repository: str, public: bool) -> str:
    """Returns its address."""
    from huggingface_hub import HfApi

    hub, kept = HfApi(), f"The export itself is complete, in {result.path}."
    with _explaining(f"The upload to {repository} failed.", kept):
        url = hub.create_repo(repository, private=not public, exist_ok=True)
        refuse_repository(url.repo_id, public, kept)  # again: time has passed, and the name now has its owner
        if result.path.is_dir():
            hub.upload_folder(repo_id=url.repo_id, folder_path=result.path)
        for file in filter(None, (result.path, result.modelfile)) if result.path.is_file() else ():
            hub.upload_file(repo_id=url.repo_id, path_or_fileobj=file, path_in_repo=file.name)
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
