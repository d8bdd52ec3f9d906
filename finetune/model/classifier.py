"""A classifier or a reward model, as a function from texts to scores."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from finetune.common.errors import ConfigError
from finetune.config.schema import Dtype
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.model.families.structure import count_parameters, silence_libraries
from finetune.model.weights.quantized import TORCH

_TOKENS_PER_BATCH = 4096


def count_classifier(folder: Path) -> int:
    """Its parameters, without its weights."""
    silence_libraries()
    with torch.device("meta"):
        return count_parameters(AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(folder)))


class Classifier:
    """With a `label`, it gives that label's probability, and otherwise the model's one score."""

    def __init__(self, folder: Path, label: int | None, compute: Dtype, device: torch.device) -> None:
        self._label, self._tokenizer = label, load_tokenizer(folder)
        self._tokenizer.truncation_side = "left"  # the answer comes last
        self._model, report = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=TORCH[compute], device_map={"": device}, output_loading_info=True, use_kernels=False
        )
        if missing := sorted(report["missing_keys"]):
            what = f"The reward model in {folder} lacks weights, so its scores would be random."
            raise ConfigError(what, "Name a model that was trained to classify or to score.", missing[0])
        config = self._model.config.get_text_config()
        self._context = min(getattr(config, "max_position_embeddings", None) or 8192, self._tokenizer.model_max_length)
        # A decoder finds each text's end by the padding token of its config.
        self._can_pad = self._tokenizer.pad_token_id is not None and self._tokenizer.pad_token_id == config.pad_token_id

    @torch.no_grad()
    def __call__(self, inputs: Sequence[str | list[dict[str, Any]]]) -> list[float]:
        """Each input is a text, or a conversation."""
        encoded = list(map(self._encode, inputs))
        order, scores = sorted(range(len(inputs)), key=lambda index: -len(encoded[index])), [0.0] * len(inputs)
        while order:
            size = max(_TOKENS_PER_BATCH // len(encoded[order[0]]), 1) if self._can_pad else 1
            batch, order = order[:size], order[size:]
            padded = self._tokenizer.pad(
                {"input_ids": [encoded[index] for index in batch]}, size > 1, padding_side="right", return_tensors="pt"
            )
            for index, score in zip(
                batch, self._score(self._model(**padded.to(self._model.device)).logits), strict=True
            ):
                scores[index] = score
        return scores

    def _encode(self, given: str | list[dict[str, Any]]) -> list[int]:
        is_chat = not isinstance(given, str) and bool(self._tokenizer.chat_template)
        if is_chat:
            given = self._tokenizer.apply_chat_template(given, tokenize=False)
        text = given if isinstance(given, str) else "\n\n".join(message["content"] for message in given)
        return list(
            self._tokenizer.encode(text, add_special_tokens=not is_chat, truncation=True, max_length=self._context)
        )

    def _score(self, logits: torch.Tensor) -> list[float]:
        if self._label is None:
            return logits[:, 0].tolist()
        is_independent = logits.shape[1] == 1 or self._model.config.problem_type == "multi_label_classification"
        return (logits.float().sigmoid() if is_independent else logits.float().softmax(-1))[:, self._label].tolist()
