"""`finetune generate`: each answer on the terminal as it is written."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from finetune.common.display import count, say
from finetune.data.rows.conversations import Conversation, Message
from finetune.data.tokens.replies import Reply
from finetune.inference.episodes import Start
from finetune.inference.options import Decoding, as_conversation
from finetune.inference.replies import ReplyStream
from finetune.inference.tuned import Tuned
from finetune.model.sampling.generation import Completion, Request
from finetune.model.sampling.sampler import Sampler


def chat(tuned: Tuned, prompts: Iterable[str], decoding: Decoding, images: Sequence[str] = ()) -> None:
    """The `images` go with the first prompt."""
    history: list[Message] = []
    if images:  # a wrong one is refused before the model loads
        tuned.request(as_conversation("", images=images, folder=Path.cwd()), decoding)
    with tuned.sampling(rows=1) as sampler:
        for turn, prompt in enumerate(prompts):
            messages = [*history, *as_conversation(prompt, images=() if turn else images, folder=Path.cwd()).messages]
            if tuned.player:
                history = [*messages, *_play(tuned, sampler, tuned.start(Conversation(messages), decoding, turn))]
                continue
            reply = _answer(tuned, sampler, tuned.request(Conversation(messages), decoding, turn))
            if tuned.saved.uses_template:  # a model of plain text continues each line by itself
                history = [*messages, reply.as_message()]


def _play(tuned: Tuned, sampler: Sampler, start: Start) -> list[Message]:
    """The calls and their results go to stderr, so that a pipe gets only the answer."""
    ((episode, _),) = tuned.play(sampler, [start])
    for turn in episode.messages if episode.limit else episode.messages[:-1]:
        if turn["role"] == "tool":
            say(f"  → {turn['content']}", stderr=True)
            continue
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ())]
        say("\n".join(filter(None, [turn.get("reasoning_content"), turn["content"], *calls])), stderr=True)
    if episode.answer.reasoning:
        say(episode.answer.reasoning, stderr=True)
    say(episode.answer.content)
    if note := episode.note():
        say(f"({note.capitalize()}.)", stderr=True)
    return episode.messages


def _answer(tuned: Tuned, sampler: Sampler, request: Request) -> Reply:
    """Reasoning and remarks go to stderr, so that a pipe gets only the answer."""
    stream = ReplyStream(tuned.replies, request.prompt)

    def listen(_: int, completion: Completion, has_ended: bool) -> None:
        is_first_content = not stream.reply.content
        delta = stream.read(completion, has_ended)
        if delta.reasoning:
            say(delta.reasoning, end="", stderr=True)
        if delta.content and is_first_content and stream.reply.reasoning:
            say("\n", stderr=True)
        say(delta.content, end="")

    (completion,) = sampler.sample([request], listen)
    reply = stream.reply
    if reply.content or not reply.tool_calls:
        say()
    for call in reply.tool_calls:
        say(json.dumps(call["function"], ensure_ascii=False))
    if not completion.has_stopped:
        say(f"(Cut off after {count(len(completion.ids), 'token')}; --max-new-tokens raises the limit.)", stderr=True)
    return reply
