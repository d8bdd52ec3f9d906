"""Greedy answers, batched or streamed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


@torch.no_grad()
def complete(
    model: Any, prompts: Sequence[list[int]], stop_ids: list[int], max_new_tokens: int, streamer: Any = None
) -> list[list[int]]:
    """The new ids for each prompt, up to and without its stop token."""
    longest = max(map(len, prompts))
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or longest + max_new_tokens
    if longest >= context:
        return [[] for _ in prompts]
    ids = torch.tensor([[stop_ids[0]] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    output = model.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=min(max_new_tokens, context - longest),
        do_sample=False,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        streamer=streamer,
    )
    answers: list[list[int]] = output[:, longest:].tolist()
    return [answer[: next((i for i, token in enumerate(answer) if token in stop_ids), None)] for answer in answers]
