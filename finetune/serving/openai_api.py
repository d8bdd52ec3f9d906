"""OpenAI's endpoints for models, chats and completions, as a FastAPI app."""

import secrets
import time
from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from finetune.common.errors import UsageError
from finetune.common.rendezvous import LOOPBACK
from finetune.serving.batcher import Batcher
from finetune.serving.body import read_body
from finetune.serving.exchange import Exchange, Failure
from finetune.serving.models import BASE, Served

MAX_BODY_BYTES = 1 << 20
MAX_BYTES_WITH_IMAGES = 32 << 20


def make_app(models: Mapping[str, Served], batcher: Batcher, key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = int(time.time())
    cards = {name: {"id": name, "object": "model", "created": started, "owned_by": "finetune"} for name in models}
    runs = [model for model in models.values() if not model.is_base]
    most_bytes = MAX_BYTES_WITH_IMAGES if any(model.tuned.saved.vision for model in runs) else MAX_BODY_BYTES

    def admit(request: Request) -> None:
        if key and not secrets.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()
        ):
            raise Failure(401, "The API key is missing or wrong.")
        # Without a key, a web page that the user visits must not be able to call us, under its name or under ours.
        if not key and (request.url.hostname not in LOOPBACK or request.headers.get("sec-fetch-site") == "cross-site"):
            raise Failure(403, "Without FINETUNE_API_KEY, only programs on this machine are answered.")

    def unknown_model() -> Failure:
        return Failure(404, f"There is no such model here. Choose from: {', '.join(models)}.")

    def chosen(name: str | None) -> Served:
        if name and name in models:
            return models[name]
        # A single run answers to any name, but must not pass for a base that is not here.
        if len(runs) > 1 or name == BASE:
            raise unknown_model()
        return runs[0]

    @app.exception_handler(Failure)
    async def refuse(_: Request, failure: Failure) -> Response:
        return Response(failure.as_json(), failure.status, media_type="application/json")

    @app.exception_handler(HTTPException)
    async def refuse_the_address(request: Request, error: HTTPException) -> Response:
        return await refuse(request, Failure(error.status_code, error.detail))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        """It needs no key, since a cluster's probe has none. Nothing is answered before the models are ready."""
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def listed(request: Request) -> Response:
        admit(request)
        return JSONResponse({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{wanted:path}")
    async def card(request: Request, wanted: str) -> Response:
        admit(request)
        if wanted not in cards:
            raise unknown_model()
        return JSONResponse(cards[wanted])

    @app.post("/v1/chat/completions")
    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        admit(request)
        try:
            body = read_body(await _content_of(request, most_bytes))
            exchange = Exchange(chosen(body.model), body, is_chat="/chat/" in request.url.path)
            await exchange.prepare()
        except UsageError as error:
            raise Failure.of(error) from None
        if not batcher.submit(exchange.tickets):
            raise Failure(429, "Too many requests are waiting. Try again shortly.")
        if body.stream:
            return StreamingResponse(exchange.events(request), media_type="text/event-stream")
        return JSONResponse(await exchange.whole(request))

    return app


async def _content_of(request: Request, most_bytes: int) -> bytes:
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > most_bytes:
                raise Failure(413, f"The request is over {most_bytes >> 20} MiB.")
    except ClientDisconnect:
        raise Failure(400, "The request was cut off.") from None
    return bytes(content)
