"""One request for a chat or a completion: from its body to tickets, and from their pieces to the response."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from fastapi import Request

from finetune.common.errors import UsageError
from finetune.data.rows.conversations import Conversation
from finetune.data.tokens.replies import Call
from finetune.inference.replies import Replies, ReplyStream
from finetune.model.sampling.generation import TokenScores
from finetune.serving.batcher import Piece, Ticket
from finetune.serving.body import Body
from finetune.serving.models import Served

# OpenAI's stand-in for minus infinity, which JSON lacks.
_NEVER = -9999.0


class Failure(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, UsageError):
            return cls(400, f"{error.what} {error.fix}".strip())
        return cls(500, f"{type(error).__name__}: {error}".splitlines()[0][:300])

    def as_json(self) -> str:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(self.status, "invalid_request_error")
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(self.status)
        return json.dumps({"error": {"message": self.message, "type": kind, "param": None, "code": code}})


class Exchange:
    def __init__(self, model: Served, body: Body, is_chat: bool) -> None:
        self._model = model
        self._body = body
        self._is_chat = is_chat
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model.name,
        }
        self._pieces = asyncio.Queue[tuple[int, Piece | Exception]]()
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0}
        self._text_offsets: dict[int, int] = {}
        self.tickets: list[Ticket] = []

    async def prepare(self) -> None:
        """Make the tickets, or raise `UsageError`."""
        model, body = self._model, self._body
        tuned = model.tuned
        prompts: Sequence[str | Conversation] = [body.conversation()] if self._is_chat else body.texts()
        tools = prompts[0].tools if isinstance(prompts[0], Conversation) else None
        decoding = body.decoding()
        copies = body.n or 1

        def ask() -> list[Any]:
            firsts = [tuned.request(prompt, decoding) for prompt in prompts]
            return [replace(first, seed=(decoding.seed, copy)) for first in firsts for copy in range(copies)]

        requests = await asyncio.to_thread(ask) if tuned.saved.vision else ask()  # decoding an image takes a while
        self._usage["prompt_tokens"] = sum(len(request.prompt) for request in requests) // copies

        options = body.sampling_options(self._is_chat, len(tuned.tokenizer))
        form = body.form(tools or [])
        replies = tuned.replies if self._is_chat else Replies(tuned.tokenizer, None)
        if body.tool_choice == "none" or (form and not form.tools):
            replies = replies.without_calls()
        wants_label = bool(self._is_chat and model.labels and not form)
        if wants_label:
            tuned.check_room_for_label(requests[0].prompt)
            if options:
                what = "This classifier gives a label and its confidence, and takes no logprobs, penalty or logit_bias."
                raise UsageError(what, "Leave those out, or serve it with --free.")
        # Either may take a second, in which other answers must still be sent.
        if form or "top_log_probs" in options:
            grammars = await asyncio.to_thread(getattr, tuned, "grammars")
        if form:
            options["grammar"] = await asyncio.to_thread(grammars.compile, form, replies, requests[0].prompt)

        loop = asyncio.get_running_loop()

        def deliverer(index: int) -> Any:
            return lambda piece: loop.call_soon_threadsafe(self._pieces.put_nowait, (index, piece))

        for index, request in enumerate(requests):
            stream = ReplyStream(replies, request.prompt, body.stops, tools)
            ticket = Ticket(
                model, replace(request, **options), stream, deliverer(index), bool(body.stream), wants_label
            )
            self.tickets.append(ticket)

    async def whole(self, request: Request) -> dict[str, Any]:
        pieces = {index: piece async for index, piece in self._arriving(request)}
        choices = [self._choice(index, pieces[index], "message") for index in sorted(pieces)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._counts()}

    async def events(self, request: Request) -> AsyncIterator[str]:
        head = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        # The roles come by themselves and in order, as from OpenAI. Their client fails or counts twice otherwise.
        role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        choices = [{"index": index, **role} for index in range(len(self.tickets)) if self._is_chat]
        try:
            async for index, piece in self._arriving(request):
                choices.append(self._choice(index, piece, "delta"))
                for choice in choices:
                    yield f"data: {json.dumps({**head, 'choices': [choice]})}\n\n"
                choices.clear()
            if (self._body.stream_options or {}).get("include_usage"):
                yield f"data: {json.dumps({**head, 'choices': [], 'usage': self._counts()})}\n\n"
        except Failure as failure:
            yield f"data: {failure.as_json()}\n\n"
        yield "data: [DONE]\n\n"

    async def _arriving(self, request: Request) -> AsyncIterator[tuple[int, Piece]]:
        """However this ends, the model stops working on the request."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            self._cancel()
            self._pieces.put_nowait((0, ConnectionError("the client has left")))

        watcher = asyncio.create_task(watch())
        unfinished = len(self.tickets)
        try:
            while unfinished:
                index, piece = await self._pieces.get()
                if isinstance(piece, Exception):
                    raise Failure.of(piece)
                if piece.finish_reason:
                    unfinished -= 1
                    self._usage["completion_tokens"] += piece.tokens
                yield index, piece
        finally:
            watcher.cancel()
            self._cancel()

    def _cancel(self) -> None:
        for ticket in self.tickets:
            ticket.is_cancelled = True

    def _choice(self, index: int, piece: Piece, holder: str) -> dict[str, Any]:
        """`holder` is `message` for a whole answer, and `delta` for a part."""
        ticket, delta, reason = self.tickets[index], piece.delta, piece.finish_reason
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": reason}
        if ticket.request.top_log_probs is not None:
            choice["logprobs"] = self._chat_logprobs(piece) if self._is_chat else self._text_logprobs(index, piece)
        if not self._is_chat:
            return choice | {"text": delta.content}

        message: dict[str, Any] = {"role": "assistant"} if holder == "message" else {}
        message["content"] = delta.content
        if reason and ticket.classified:
            message["confidence"] = self._model.tuned.confidence(ticket.classified)
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            calls = list(map(_as_openai, delta.tool_calls[: self._body.most_calls]))
            message["tool_calls"] = (
                calls if holder == "message" else [{"index": at} | each for at, each in enumerate(calls)]
            )
            message["content"] = delta.content or None
            choice["finish_reason"] = "tool_calls" if reason == "stop" else reason
        return choice | {holder: message}

    def _chat_logprobs(self, piece: Piece) -> dict[str, Any]:
        def with_rivals(token: int, scores: TokenScores) -> dict[str, Any]:
            return self._token(token, scores.chosen) | {
                "top_logprobs": [self._token(*each) for each in scores.likeliest]
            }

        return {"content": [with_rivals(*each) for each in piece.scored], "refusal": None}

    def _text_logprobs(self, index: int, piece: Piece) -> dict[str, Any]:
        found: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        offset = self._text_offsets.get(index, 0)
        for token, scores in piece.scored:
            own = self._token(token, scores.chosen)
            rivals = [*(self._token(*each) for each in scores.likeliest), own]
            found["tokens"].append(own["token"])
            found["token_logprobs"].append(own["logprob"])
            found["top_logprobs"].append({each["token"]: each["logprob"] for each in rivals})
            found["text_offset"].append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in own["bytes"])  # the bytes that begin a character
        self._text_offsets[index] = offset
        return found

    def _token(self, token: int, log_prob: float) -> dict[str, Any]:
        own = self._model.tuned.grammars.bytes_of(token)
        return {"token": own.decode(errors="backslashreplace"), "logprob": max(_NEVER, log_prob), "bytes": list(own)}

    def _counts(self) -> dict[str, int]:
        return {**self._usage, "total_tokens": sum(self._usage.values())}


def _as_openai(call: Call) -> dict[str, Any]:
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    # Mistral's templates take back only an id of nine letters or digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
