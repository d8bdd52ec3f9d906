"""A finished run's model, loaded on this machine to answer and to be scored."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from finetune.data.rows.conversations import Message
from finetune.data.tokens.chat import ChatFormat, added_bos
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.errors import Damaged, UsageError
from finetune.hub import BASE_FIX, ModelFiles, check_digests, fetch_weights, find_base, locate, places_of
from finetune.model.build import load_saved, release
from finetune.model.families.structure import load_config, outline, silence_libraries
from finetune.model.generate import complete
from finetune.model.weights import format1
from finetune.plan.hardware import detect
from finetune.plan.precision import plan_precision, runnable_dtype
from finetune.run.folder import RunFolder
from finetune.stored import check_files


class Tuned:
    def __init__(self, folder: RunFolder, overrides: Mapping[str, Any] | None = None) -> None:
        """Of the `overrides`, it takes `model.name`: where the base is now."""
        if not folder.model.is_dir():
            raise UsageError(f"{folder.path} has no trained model yet.", "Run its command again, which finishes it.")
        silence_libraries()
        self.folder, self.plan, self.saved, self.config = folder, folder.plan(), folder.saved_model(), folder.config()
        self._base_name: str | None = (overrides or {}).get("model.name")
        self._base: ModelFiles | None = None
        self.is_adapter = self.plan.method != "full"
        self.tokenizer = load_tokenizer(folder.model, self.config.model.trust_remote_code)
        self.hardware = hardware = detect()
        self.device = torch.device(hardware.kind)
        compute = runnable_dtype(self.saved.compute, "single", hardware)
        self.precision = plan_precision(self.plan.method, "single", hardware, self.plan.facts, compute)

    def base_files(self) -> ModelFiles:
        """Refused unless they are the ones that it was trained on."""
        if self._base is None and self._base_name:
            self._check_base(files := locate(os.fspath(self._base_name), self.saved.revision))
            self._base = files
        self._base = self._base or find_base(self.saved.base, self.saved.revision, self.folder.path, self._check_base)
        return self._base

    def processor_files(self, original: Path) -> Path:
        """The folder to copy the tokenizer's files from. The first release rewrote them, so there it is `original`."""
        return self.folder.model if self.saved.files else original

    def _check_base(self, files: ModelFiles) -> None:
        fetch_weights(files)
        check_digests(files, self.saved.base_files)
        if self.saved.base_files or (self.saved.revision and not files.commit):
            return
        # The first release kept only a mark, from samples of the base and of any adapter that the run went on from.
        adapter = None
        if Path(self.config.model.name).name != Path(self.saved.base).name:
            folders = (Path(self.config.model.name), Path(self.config.model.name) / "model")
            if not any(folder.exists() for folder in folders):
                return
            adapter = next((folder for folder in folders if (folder / "adapter_config.json").exists()), None)
        mark = dataclasses.replace(files, adapter=adapter).weights_digest()
        if mark != self.folder.record().identity["model.name (weights)"]:
            raise Damaged(files.folder, "its weights are not those that the run was trained on", BASE_FIX)

    @cached_property
    def adapter(self) -> Path:
        """The saved one, or a mended copy that lasts as long as this object."""
        trusted = self.config.model.trust_remote_code
        config = load_config(self.base_files().folder, trusted)
        if not format1.needs_mending(self.folder.model, config):
            return self.folder.model
        self._scratch = TemporaryDirectory(prefix="finetune-adapter-")
        format1.write_mended(self.folder.model, outline(config, trusted), Path(self._scratch.name))
        return Path(self._scratch.name)

    def load(self, tuned: bool = True, towers: bool = False, as_started: bool = False) -> Any:
        """As it was trained: a QLoRA adapter sits on 4-bit weights. `as_started` is the model before step 1."""
        earlier = self._earlier_adapter() if as_started else None
        vocabulary, whole = self.saved.vocabulary, tuned and not self.is_adapter
        model, _ = load_saved(
            self.folder.model if whole else self.base_files().folder,
            self.adapter if tuned and self.is_adapter else earlier,
            vocabulary.replace(new_ids=()) if whole else vocabulary,
            self.plan.facts,
            self.precision,
            self.device,
            self.config.model.trust_remote_code,
            towers,
        )
        model.generation_config.eos_token_id = list(self.saved.stop_ids)
        return model

    def _earlier_adapter(self) -> Path | None:
        """The one that this run went on from, if it did."""
        if not self.saved.earlier_adapter:
            return None
        path, digests = self.saved.earlier_adapter
        for candidate in places_of(path, self.folder.path):
            with suppress(Damaged):
                check_files(candidate, digests, "")
                return candidate
        what = f"This run is measured against the adapter that it went on from, and that is no longer at {path}."
        raise UsageError(what, "Put it back there, as it was.")

    @contextmanager
    def loaded(self, tuned: bool = True, as_started: bool = False) -> Iterator[Any]:
        model = self.load(tuned, as_started=as_started)
        try:
            yield model
        finally:
            release(model)

    def prompt(self, messages: list[Message]) -> str:
        """With the training template and system prompt; or plain, if that is how it was trained."""
        if not self.saved.uses_template:
            bos = added_bos(self.tokenizer)
            return bos + str(messages[-1]["content"]).removeprefix(bos)
        if self.saved.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.saved.system}, *messages]
        return ChatFormat(self.tokenizer).prompt(messages)

    def starts_with_bos(self) -> bool:
        """Whether the tokenizer adds one to plain text, and the training prompts have it too."""
        bos = added_bos(self.tokenizer)
        return bool(bos and self.prompt([{"role": "user", "content": "a"}]).startswith(bos))

    def answer(
        self, model: Any, messages: list[Message], max_new_tokens: int, write: Callable[[str], object] | None
    ) -> str:
        prompt, context = (
            self.tokenizer.encode(self.prompt(messages), add_special_tokens=False),
            self.plan.facts.context,
        )
        if not prompt or len(prompt) >= (context or len(prompt) + 1):
            raise UsageError(f"The prompt has {len(prompt)} tokens, and the model reads 1 to {context}.", "Change it.")
        streamer = None
        if write:
            streamer = transformers.TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
            streamer.on_finalized_text = lambda text, stream_end=False: write(text)
        (ids,) = complete(model, [prompt], list(self.saved.stop_ids), max_new_tokens, streamer)
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))
