"""The model's tokenizer, with the run's template and new tokens, stored once for the ranks and the saved model."""

from __future__ import annotations

from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from finetune.common.errors import ConfigError, UsageError
from finetune.common.files import cache_folder, digest, expanded, write_text
from finetune.common.hub import ModelFiles
from finetune.common.stored import cached_folder
from finetune.config.schema import Model
from finetune.config.values import Frozen
from finetune.data.tokens.chat import CHATML, PLAIN, ChatFormat, added_bos
from finetune.data.tokens.prompting import without_preamble

_FORMAT = 2


class Vocabulary(Frozen):
    folder: Path
    size: int
    template: str
    """`own`, `plain`, `chatml` or a file."""
    was_chat_model: bool
    stop_id: int
    eos_id: int | None
    added: dict[int, str]
    """Control tokens, and any others outside the tokenizer's learned vocabulary."""
    trained_ids: tuple[int, ...]
    """Tokens whose embeddings are trained under LoRA too."""
    new_ids: tuple[int, ...]
    """Those of them that the model has never seen."""


class TokenizerSetup:
    """Loads transformers only if something is not cached yet."""

    def __init__(self, files: ModelFiles, model: Model, template: str | None = None) -> None:
        """`template` is the text that `model.chat_template` had in training, or its processor's template."""
        self._files, self._model = files, model
        self.template = template or _template_text(model.chat_template)
        self.identity = digest(files.tokenizer_digest(), self.template, model.new_tokens)
        self.key = digest(_FORMAT, self.identity, version("transformers"), version("tokenizers"))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        def write(partial: Path) -> None:
            write_text(partial / "vocabulary.json", self._build(partial / "files").model_dump_json())

        folder = cached_folder(cache_folder("tokenizers") / self.key, write)
        return Vocabulary.model_validate_json((folder / "vocabulary.json").read_bytes()).replace(
            folder=folder / "files"
        )

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.vocabulary.folder, self._model.trust_remote_code)

    def _build(self, folder: Path) -> Vocabulary:
        from tokenizers import AddedToken

        tokenizer = load_tokenizer(self._files.tokenizer_folder, self._model.trust_remote_code)
        was_chat_model = bool(tokenizer.chat_template or (self.template and not self._model.chat_template))
        known = tokenizer.get_vocab()
        name = self._model.chat_template or ("own" if was_chat_model else "plain")
        needed = ["<|im_start|>", "<|im_end|>"] if name == "chatml" else []
        trained = list(dict.fromkeys([*self._model.new_tokens, *(token for token in needed if token not in known)]))
        if name != "own":
            bos = "{{ bos_token }}" if added_bos(tokenizer) and name in ("plain", "chatml") else ""
            tokenizer.chat_template = bos + (self.template or PLAIN)
        elif self.template:  # its processor's
            tokenizer.chat_template = without_preamble(self.template)
        for token in trained:
            # Stock readers leave control tokens out of an answer, so a label such as <|yes|> must not be one.
            is_control = token in tokenizer.get_chat_template()
            if token not in known:
                tokenizer.add_tokens([AddedToken(token, special=is_control, normalized=False)], is_control)
        stop = ChatFormat(tokenizer).stop
        if name != "own":
            tokenizer.eos_token = stop
        tokenizer.save_pretrained(folder)
        ids = tokenizer.get_vocab()
        return Vocabulary(
            folder=folder,
            size=max(ids.values()) + 1,
            template=name,
            was_chat_model=was_chat_model,
            stop_id=ids[stop],
            eos_id=tokenizer.eos_token_id,
            added={index: token for token, index in tokenizer.get_added_vocab().items()},
            trained_ids=tuple(ids[token] for token in trained),
            new_ids=tuple(ids[token] for token in trained if token not in known),
        )


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer, logging

    logging.set_verbosity_error()
    try:
        # Where mistral_common is installed, the default is its tokenizer, which has no offsets and no Jinja template.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, mistral_format=False)
    except Exception as error:  # tokenizers raises nothing more specific for a damaged file
        fix = "Put the tokenizer's files beside the model. If it brings its own code, set model.trust_remote_code=true."
        raise UsageError(f"The tokenizer in {folder} does not load.", fix, str(error).strip()[:400]) from None
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:  # transformers makes an empty one when files are missing
        raise UsageError(f"{folder} holds no tokenizer.", "Save the model's tokenizer into that folder.")
    if isinstance(tokenizer.chat_template, str):  # we prepare the messages ourselves, as in training
        tokenizer.chat_template = without_preamble(tokenizer.chat_template)
    return tokenizer


def _template_text(name: str | None) -> str | None:
    if name is None or name in ("chatml", "plain"):
        return name and {"chatml": CHATML, "plain": PLAIN}[name]
    if not expanded(name).is_file():
        raise ConfigError(f"model.chat_template={name} is not a file.", "Give chatml, plain or a Jinja file's path.")
    return expanded(name).read_text(encoding="utf-8-sig")
