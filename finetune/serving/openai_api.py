"""OpenAI's endpoints for models, chats and completions, as a FastAPI app."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from finetune.common.errors import UsageError
from finetune.common.rendezvous import LOOPBACK
from finetune.config.schema import is_no_template_option
from finetune.data.rows.conversations import Conversation
from finetune.inference.options import Decoding, as_conversation
from finetune.inference.replies import Delta, Replies, ReplyStream
from finetune.inference.tuned import Tuned
from finetune.serving.batcher import Batcher, Piece, Ticket

MAX_BODY_BYTES = 1 << 20
_USUAL_TOKENS, _MOST_CHOICES = 1024, 16
# Any other option could change the answer, so it is refused unless it is empty or has the value that changes nothing.
_HARMLESS = re.compile(r"model|user|metadata|store|service_tier|safety_identifier|prompt_cache_\w+|parallel_tool_calls")
_NEUTRAL = {"repetition_penalty": 1, "top_k": -1, "best_of": 1, "response_format": {"type": "text"}}

Stop = Annotated[str, Field(min_length=1, max_length=200)]


class Body(BaseModel, extra="allow", allow_inf_nan=False):
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt: str | list[str] | None = None
    max_tokens: Annotated[int, Field(gt=0)] | None = None
    max_completion_tokens: Annotated[int, Field(gt=0)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    n: Annotated[int, Field(gt=0, le=_MOST_CHOICES)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


def make_app(tuned: Tuned, batcher: Batcher, name: str, key: str | None) -> FastAPI:
    app, started = FastAPI(openapi_url=None), int(time.time())
    card = {"id": name, "object": "model", "created": started, "owned_by": "finetune"}

    def admit(request: Request) -> None:
        if key and not secrets.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()
        ):
            raise HTTPException(401, "The API key is missing or wrong.")
        # Without a key, a web page that the user visits must not be able to call us, under its name or under ours.
        if not key and (request.url.hostname not in LOOPBACK or request.headers.get("sec-fetch-site") == "cross-site"):
            raise HTTPException(403, "Without FINETUNE_API_KEY, only programs on this machine are answered.")

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return Response(
            json.dumps(_error(error.status_code, error.detail)), error.status_code, media_type="application/json"
        )

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        admit(request)
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{wanted:path}")
    async def model(request: Request, wanted: str) -> Response:
        admit(request)
        if wanted != name:
            raise HTTPException(404, f"The only model here is {name}.")
        return JSONResponse(card)

    @app.post("/v1/chat/completions")
    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        admit(request)
        is_chat = "/chat/" in request.url.path
        exchange = _Exchange(tuned, await _read(request), name, is_chat, wants_label=is_chat and bool(batcher.labels))
        if not batcher.submit(exchange.tickets):
            raise HTTPException(429, "Too many requests are waiting. Try again shortly.")
        if exchange.body.stream:
            return StreamingResponse(exchange.events(request), media_type="text/event-stream")
        return JSONResponse(await exchange.whole(request))

    return app


async def _read(request: Request) -> Body:
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The request is over {MAX_BODY_BYTES >> 20} MiB.")
        body = Body.model_validate_json(content)
    except ClientDisconnect:
        raise HTTPException(400, "The request was cut off.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"{(*first['loc'], 'The request')[0]}: {first['msg']}.") from None
    for option, value in (body.model_extra or {}).items():
        if value and value != _NEUTRAL.get(option) and not _HARMLESS.fullmatch(option):
            raise HTTPException(
                400, f"{option[:60]} is not supported. For that, export the model and serve it with vLLM."
            )
    return body


def _error(status: int, message: str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class _Exchange:
    """One request, and its choices."""

    def __init__(self, tuned: Tuned, body: Body, name: str, is_chat: bool, wants_label: bool) -> None:
        self.body, self._is_chat, self._tuned = body, is_chat, tuned
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": name,
        }
        self._pieces, loop = asyncio.Queue[tuple[int, Piece | Exception]](), asyncio.get_running_loop()
        try:
            limit = body.max_completion_tokens or body.max_tokens or _USUAL_TOKENS
            decoding = Decoding.of(limit, body.temperature, 1 if body.top_p is None else body.top_p, body.seed)
            prompts, copies = self._prompts(), body.n or 1
            requests = [tuned.request(prompt, decoding, copy) for prompt in prompts for copy in range(copies)]
            if wants_label:
                tuned.check_room_for_label(requests[0].prompt)
        except UsageError as error:
            raise HTTPException(400, f"{error.what} {error.fix}") from None
        self._usage = {"prompt_tokens": sum(len(each.prompt) for each in requests) // copies, "completion_tokens": 0}
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []

        def deliverer(index: int) -> Any:
            return lambda piece: loop.call_soon_threadsafe(self._pieces.put_nowait, (index, piece))

        replies = tuned.replies if is_chat else Replies(tuned.tokenizer, None)
        tools = prompts[0].tools if isinstance(prompts[0], Conversation) else None
        self.tickets = [
            Ticket(each, ReplyStream(replies, each.prompt, stops, tools), deliverer(index), wants_label)
            for index, each in enumerate(requests)
        ]

    async def whole(self, request: Request) -> dict[str, Any]:
        reasons = {index: piece.finish_reason async for index, piece in self._arriving(request)}
        choices = []
        for index, ticket in enumerate(self.tickets):
            reply = ticket.stream.reply
            whole = Delta(reply.content, reply.reasoning, reply.tool_calls)
            choices.append(self._choice(index, whole, reasons[index], "message"))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._counts()}

    async def events(self, request: Request) -> AsyncIterator[str]:
        head = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        begun: set[int] = set()
        try:
            async for index, piece in self._arriving(request):
                choice = self._choice(index, piece.delta, piece.finish_reason, "delta")
                if self._is_chat and index in begun:  # clients join up whatever a delta holds
                    del choice["delta"]["role"]
                begun.add(index)
                yield f"data: {json.dumps({**head, 'choices': [choice]})}\n\n"
            if (self.body.stream_options or {}).get("include_usage"):
                yield f"data: {json.dumps({**head, 'choices': [], 'usage': self._counts()})}\n\n"
        except HTTPException as error:
            yield f"data: {json.dumps(_error(error.status_code, error.detail))}\n\n"
        yield "data: [DONE]\n\n"

    def _prompts(self) -> Sequence[str | Conversation]:
        body = self.body
        if self._is_chat:
            if name := next(filter(is_no_template_option, body.chat_template_kwargs or ()), None):
                raise UsageError(f"chat_template_kwargs cannot set {name[:60]}.", "Remove it.")
            conversation = as_conversation(body.messages, None if body.tool_choice == "none" else body.tools)
            return [conversation._replace(options=body.chat_template_kwargs)]
        prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt or []
        if not 0 < len(prompts) * (body.n or 1) <= _MOST_CHOICES:
            raise UsageError("prompt is missing, or asks for too many answers.", f"Give 1 to {_MOST_CHOICES} texts.")
        return prompts

    async def _arriving(self, request: Request) -> AsyncIterator[tuple[int, Piece]]:
        """However this ends, the model stops working on the request."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            self._cancel()
            self._pieces.put_nowait((0, ConnectionError("the client has left")))

        watcher, unfinished = asyncio.create_task(watch()), len(self.tickets)
        try:
            while unfinished:
                index, piece = await self._pieces.get()
                if isinstance(piece, Exception):
                    raise HTTPException(500, f"{type(piece).__name__}: {piece}".splitlines()[0][:300])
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

    def _choice(self, index: int, delta: Delta, reason: str | None, holder: str) -> dict[str, Any]:
        choice = {"index": index, "logprobs": None, "finish_reason": reason}
        if not self._is_chat:
            return choice | {"text": delta.content}
        message: dict[str, Any] = {"role": "assistant", "content": delta.content}
        if reason and (classified := self.tickets[index].classified):
            message["confidence"] = self._tuned.confidence(classified)
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [_as_openai(place, call) for place, call in enumerate(delta.tool_calls)]
            message["content"] = delta.content or None
            choice["finish_reason"] = "tool_calls" if reason == "stop" else reason
        return choice | {holder: message}

    def _counts(self) -> dict[str, int]:
        return {**self._usage, "total_tokens": sum(self._usage.values())}


def _as_openai(place: int, call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    # Mistral's templates take back only an id of nine letters or digits.
    return {"index": place, "id": secrets.token_hex(5)[:9], "type": "function", "function": function}
