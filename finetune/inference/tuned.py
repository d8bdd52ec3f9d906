"""A finished run's model, loaded on this machine to answer and to be scored."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from finetune.common.errors import Damaged, GuardError, UsageError
from finetune.common.findings import enforce
from finetune.common.hub import ModelFiles, fetch_weights, find_base, locate, places_of
from finetune.common.stored import check_files
from finetune.data.read.images import ImageFile, ImageSource, inspect_image
from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation, Message
from finetune.data.rows.images import images_in, with_markers
from finetune.data.tokens.chat import ChatFormat, added_bos
from finetune.data.tokens.text import TextEncoder
from finetune.data.tokens.tokenizer import Vocabulary, load_tokenizer
from finetune.guards.proof import plain_words, prove_for_inference, prove_sampler
from finetune.inference.episodes import Played, Player, Start
from finetune.inference.grammars import Grammars
from finetune.inference.options import Decoding
from finetune.inference.replies import Replies, frame_of, without_frame
from finetune.model.build import load_saved, release, twin_of, with_adapter
from finetune.model.devices import free_bytes
from finetune.model.families.structure import find_blocks, load_config, outline, silence_libraries
from finetune.model.network import Network
from finetune.model.read_facts import read_facts
from finetune.model.sampling.generation import Request
from finetune.model.sampling.sampler import Sampler
from finetune.model.sampling.scores import Classified, LabelTree
from finetune.model.save import greedy
from finetune.model.tower import Tower
from finetune.model.weights import format1
from finetune.plan.facts import Facts
from finetune.plan.hardware import detect
from finetune.plan.images import ImageModel
from finetune.plan.kernels import attention_kernel, scan_kernels
from finetune.plan.precision import plan_precision, runnable_dtype
from finetune.plan.sampling import MOST_ROWS, Room, sampling_room, spread_blocks
from finetune.plan.schema import INFERENCE_KERNELS
from finetune.run import checkpoints
from finetune.run.folder import RunFolder
from finetune.scoring.tools import Toolbox, tools_muted

_PACK_TOKENS = 4096
USUAL_LENGTH = 1024
_SHARE_OF_FREE = 0.7
_MOST_IMAGES = 64


class Tuned:
    def __init__(self, folder: RunFolder, overrides: Mapping[str, Any] | None = None) -> None:
        """Of the `overrides`, it takes `model.name`: where the base is now."""
        if not folder.model.is_dir():
            newest = next(reversed(checkpoints.listed(folder.checkpoints).values()), None)
            raise UsageError(
                f"{folder.path} has no trained model yet.",
                "Run its command again, which finishes it." + (f" Or name a checkpoint: {newest}" if newest else ""),
            )
        silence_libraries()
        self.folder, self.plan, self.saved, self.config = folder, folder.plan(), folder.saved_model(), folder.config()
        self._base_name: str | None = (overrides or {}).get("model.name")
        self._base: ModelFiles | None = None
        self.is_adapter = self.plan.method != "full"
        self.tokenizer = load_tokenizer(folder.model, self.config.model.trust_remote_code)
        self._encoder = TextEncoder(self.tokenizer)
        self.hardware = hardware = detect()
        self.device = torch.device("cuda", 0) if hardware.kind == "cuda" else torch.device("cpu")
        compute = runnable_dtype(self.saved.compute, "single", hardware)
        self.precision = plan_precision(self.plan.method, "single", hardware, self.plan.facts, compute)

    def base_files(self) -> ModelFiles:
        """Refused unless they are the ones that it was trained on."""
        if self._base is None and self._base_name:
            self._check_base(files := locate(os.fspath(self._base_name), self.saved.revision))
            self._base = files
        self._base = self._base or find_base(self.saved.base, self.saved.revision, self.folder.path, self._check_base)
        return self._base

    def _check_base(self, files: ModelFiles) -> None:
        fetch_weights(files)
        self.folder.check_base(files, self.saved)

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
        vocabulary = self.saved.vocabulary
        if tuned and not self.is_adapter:
            return self._load(self.folder.model, None, vocabulary.replace(new_ids=()), towers)
        earlier = self._earlier_adapter() if as_started else None
        return self._load(self.base_files().folder, self.adapter if tuned else earlier, vocabulary, towers)

    def load_bare(self) -> Any:
        """The base without any run's tokens or adapter, for `load_on`."""
        return self._load(self.base_files().folder, None, None, towers=False)

    def load_on(self, bare: Any, tuned: bool = True) -> Any:
        """What `load` gives, sharing the weights of `bare`."""
        vocabulary = self.saved.vocabulary
        adapter = self.adapter if tuned else None
        return with_adapter(twin_of(bare, vocabulary), adapter, vocabulary, self.precision, self.device)[0]

    def _load(self, folder: Path, adapter: Path | None, vocabulary: Vocabulary | None, towers: bool) -> Any:
        trusted = self.config.model.trust_remote_code
        model, _ = load_saved(
            folder, adapter, vocabulary, self.plan.facts, self.precision, self.device, trusted, towers, self._spread
        )
        inner = model.get_base_model() if hasattr(model, "peft_config") else model
        inner.generation_config = greedy(inner.generation_config, self.saved.stop_ids)
        return model

    @cached_property
    def _spread(self) -> list[torch.device]:
        return [torch.device("cuda", card) for card in spread_blocks(self.plan.facts, self.precision, self.hardware)]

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

    @contextmanager
    def sampling(self, tuned: bool = True, as_started: bool = False, rows: int = MOST_ROWS) -> Iterator[Sampler]:
        """The model with our kernels and our sampler, as far as each proves itself here. `rows` are decoded at once."""
        with self.loaded(tuned, as_started) as model:
            sampler = self.proven_sampler(model, self.room(rows))
            with sampler.ready():
                yield sampler

    def proven_sampler(self, model: Any, room: Room) -> Sampler:
        network = self._network(model, room)
        compute = self.precision.compute
        source = plain_words(self.tokenizer)
        prove_for_inference(network, source, compute)
        sampler = Sampler(network, self.saved.stop_ids)
        enforce(prove_sampler(sampler, source, compute), self.config.guards.skip, GuardError)
        return sampler

    def room(self, rows: int) -> Room:
        """What sampling may take, now that the weights are loaded."""
        encoding = 0.0
        if self.tower and (images := ImageModel.of(self.config, self._facts, self.plan.workload, 4)):
            encoding = images.encoding_bytes
        # Spread out, the cache is spread too; but what passes through, and the copied weights, may all be on one card.
        spare = _SHARE_OF_FREE * max(min(map(free_bytes, {self.device, *self._spread})) - encoding, 0)
        room = sampling_room(self._facts, self.precision, spare, rows, USUAL_LENGTH, self._pack_tokens)
        # The cache takes only what it needs, so longer texts may have the rest.
        return room._replace(cache_bytes=room.cache_bytes + int(max(spare - room.size, 0)))

    @cached_property
    def _facts(self) -> Facts:
        """A stored plan may be for the language model alone, and may lack what later releases read off a model."""
        folder = self.base_files().folder if self.is_adapter else self.folder.model
        return read_facts(folder, self.config.model.trust_remote_code)

    @property
    def _pack_tokens(self) -> int:
        return max(self.plan.execution.pack_tokens, _PACK_TOKENS)

    def _network(self, model: Any, room: Room) -> Network:
        blocks = find_blocks(model.get_base_model() if hasattr(model, "peft_config") else model)
        facts = self._facts.replace(blocks=blocks)
        kernels = (*INFERENCE_KERNELS, *scan_kernels(facts, self.hardware, self.precision))
        execution = self.plan.execution.with_kernels(kernels).replace(
            recompute=0,
            keep_attention=False,
            pack_tokens=self._pack_tokens,
            attention=attention_kernel(facts, self.hardware, self.precision),
            share_prefix=not facts.unpackable,
            cache_bytes=room.cache_bytes,
            dense_bytes=room.dense_bytes,
        )
        network = Network(model, facts, execution, self.device)
        network.tower = self.tower
        return network

    @cached_property
    def tower(self) -> Tower | None:
        """None unless it was trained on images."""
        if not self.saved.vision:
            return None
        folder = self.base_files().folder if self.is_adapter else self.folder.model
        return Tower(folder, self.saved.vision, self.precision.compute, self.device)

    @cached_property
    def replies(self) -> Replies:
        return Replies(self.tokenizer, self.saved.prompting if self.saved.uses_template else None)

    @cached_property
    def player(self) -> Player | None:
        """None unless it was trained with tools. Making it runs their files."""
        if not self.config.rollout.tools:
            return None
        config = self.folder.with_own_code(self.config)
        return Player(config, Toolbox(config), self.replies, lambda prompt: self.request(prompt, Decoding.of(1)).prompt)

    def start(
        self, given: Conversation, decoding: Decoding, row: int = 0, columns: dict[str, Any] | None = None
    ) -> Start:
        """The start of an episode, with the run's tools on offer."""
        assert self.player
        prompt = given._replace(tools=self.player.toolbox.schemas)
        request = self.request(prompt, decoding, row)
        return Start(
            request, prompt._replace(messages=with_markers(prompt.messages)), columns or {}, f"prompt {row + 1}"
        )

    def play(
        self, sampler: Sampler, starts: Sequence[Start], listen: Callable[[int, Played], object] = lambda *_: None
    ) -> list[Played]:
        assert self.player
        with tools_muted():
            return self.player.play(sampler, starts, listen)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.saved.stop_ids, self.saved.prompting.has_reasoning, self._own_tokens)

    @property
    def _own_tokens(self) -> tuple[str, ...]:
        """The special tokens that a row's text may spell."""
        return (*self.config.data.control_tokens, *self.config.model.new_tokens)

    @cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer).keeping_text(self._own_tokens, self.config.data.usual_system)

    def prompt(self, messages: list[Message], tools: Any = None, options: dict[str, Any] | None = None) -> str:
        """With the training template, its options and the system prompt; or plain, if that is how it was trained."""
        if not self.saved.uses_template:
            return self._format.plain_as_text("\n\n".join(str(message["content"]) for message in messages))
        if self.saved.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.saved.system}, *messages]
        try:
            return self._format.prompt(messages, tools, self.saved.template_options | (options or {}))
        except Malformed as problem:
            raise UsageError(f"The prompt cannot be used: {problem.what}.", problem.fix) from None

    def request(self, given: str | Conversation, decoding: Decoding, row: int = 0, prefill: str = "") -> Request:
        """A text is continued, and a conversation is answered. Each `row` gets its own random numbers."""
        text = self._format.plain_as_text(given) if isinstance(given, str) else self.prompt(*given)
        images: list[ImageFile] = []
        if sources := images_in(given.messages) if isinstance(given, Conversation) else []:
            text, images = self._with_images(text, sources)
        text += self._format.as_text(prefill)
        if re.search(r"[\ud800-\udfff]", text):
            raise UsageError("The prompt holds half of a surrogate pair.", "Remove the broken \\u escape.")
        ids, context = self._encoder.ids(text).tolist(), self.plan.facts.context
        is_plain = isinstance(given, str) or not self.saved.uses_template
        # As in training, the token is put before the ids. Before the text, it would change the first word's tokens.
        if is_plain and added_bos(self.tokenizer) and ids[:1] != [self.tokenizer.bos_token_id]:
            ids.insert(0, self.tokenizer.bos_token_id)
        if not ids or len(ids) >= (context or len(ids) + 1):
            raise UsageError(f"The prompt has {len(ids)} tokens, and the model reads 1 to {context}.", "Change it.")
        media = self.saved.vision.media_in(ids, images) if self.saved.vision else ()
        seed = (decoding.seed, row)
        return Request(ids, decoding.max_new_tokens, decoding.temperature, decoding.top_p, seed, media=media)

    def _with_images(self, text: str, sources: list[ImageSource]) -> tuple[str, list[ImageFile]]:
        if not self.saved.vision:
            raise UsageError("This run was trained on text alone, and takes no image.", "Leave the image out.")
        if len(sources) > _MOST_IMAGES:
            raise UsageError(f"The prompt has over {_MOST_IMAGES} images.", "Ask about fewer at a time.")
        try:
            images = list(map(inspect_image, sources))
            return self.saved.vision.expanded(text, images), images
        except Malformed as problem:
            raise UsageError(f"The prompt cannot be used: {problem.what}.", problem.fix) from None

    @cached_property
    def labels(self) -> LabelTree | None:
        """None unless it is a classifier."""
        return LabelTree(self.saved.labels) if self.saved.labels else None

    def check_room_for_label(self, prompt: Sequence[int]) -> None:
        assert self.labels
        context = self.plan.facts.context
        if context and len(prompt) + self.labels.depth > context:
            what = f"The prompt has {len(prompt)} tokens, which leaves no room for a label in {context}."
            raise UsageError(what, "Shorten it.")

    def confidence(self, classified: Classified) -> float:
        return self.saved.calibration.confidence(classified.log_odds)

    def question_in(self, prompt: Sequence[int]) -> str:
        return without_frame(self.tokenizer, self._frame, prompt)

    @cached_property
    def _frame(self) -> tuple[str, str]:
        return frame_of(self.tokenizer, self.saved.prompting) if self.saved.is_chat else ("", "")

    def starts_with_bos(self) -> bool:
        """Whether the tokenizer adds one to plain text, and the training prompts have it too."""
        bos = added_bos(self.tokenizer)
        if not (bos and self.saved.uses_template):
            return bool(bos)
        return self.prompt([{"role": "user", "content": "a"}]).startswith(bos)
