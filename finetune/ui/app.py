"""The page's addresses. All are relative and one level deep, so that they work under any port."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlencode

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, RedirectResponse, Response, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from finetune.common.display import count
from finetune.common.errors import FinetuneError, UsageError
from finetune.config.schema import Config, Method
from finetune.data.read.records import Malformed
from finetune.report.page import environment, thumbnail
from finetune.run.folder import RunFolder
from finetune.run.listing import Listed, list_runs, read_run, setting_as_text
from finetune.scoring.verdict import is_share, score_as_text
from finetune.ui import commands
from finetune.ui.access import Roots
from finetune.ui.chat import Chat
from finetune.ui.comparison import MOST_RUNS, comparison_values
from finetune.ui.data_files import MOST_UPLOAD_BYTES, offered_files, store_upload
from finetune.ui.new_run import FIELDS, Proposal, propose
from finetune.ui.run_page import MOST_ROWS_SHOWN, run_values

_HERE = Path(__file__).parent
_MOST_CHAT_BYTES = 64 << 20


class Site:
    """Makes addresses and pages."""

    def __init__(self, roots: Roots, token: str) -> None:
        self._roots = roots
        self._token = token
        self.templates = environment(self._image_url, _HERE / "templates")
        self.templates.globals.update(url=self.url, roots=roots, count=count, is_share=is_share)
        self.templates.globals.update(token=token, most_rows=MOST_ROWS_SHOWN, most_upload_bytes=MOST_UPLOAD_BYTES)
        self.templates.filters.update(name=roots.name_of, setting=setting_as_text, score=score_as_text)
        self.templates.policies["json.dumps_kwargs"] = {}  # a plot's lines keep their order

    def url(self, address: str, query: Mapping[str, Any] | None = None, **more: Any) -> str:
        given = {name: value for name, value in {**(query or {}), **more}.items() if value}
        return f"{address}?{urlencode(given | {'token': self._token}, doseq=True, errors='replace')}"

    def page(self, template: str, status: int = 200, **values: Any) -> Response:
        text = self.templates.get_template(f"{template}.html.jinja").render(values)
        return HTMLResponse(text.encode(errors="replace"), status)

    def to_run(self, run: Path, anchor: str = "") -> Response:
        return RedirectResponse(self.url("run", path=self._roots.name_of(run)) + anchor, 303)

    def _image_url(self, path: str) -> str:
        try:
            return self.url("image", file=path) if self._roots.image(path).is_file() else ""
        except UsageError:
            return ""


def make_app(roots: Roots, token: str) -> FastAPI:
    site = Site(roots, token)
    chat = Chat(roots.work)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await chat.close()

    app = FastAPI(openapi_url=None, lifespan=lifespan, redirect_slashes=False)
    app.mount("/static", StaticFiles(directory=_HERE / "static"))

    @app.exception_handler(FinetuneError)
    def refuse(request: Request, error: FinetuneError, status: int = 400) -> Response:
        if request.url.path in ("/upload", "/answers"):  # which only the page's script calls
            return JSONResponse({"what": error.what, "fix": error.fix}, status)
        return site.page("error", status, error=error)

    @app.exception_handler(OSError)
    def refuse_the_file(request: Request, error: OSError) -> Response:
        fix = "Check that you may read and write there, and that the disk has room."
        return refuse(request, UsageError(f"{error.strerror}: {error.filename or roots.runs}.", fix), 500)

    @app.exception_handler(HTTPException)
    def refuse_the_address(request: Request, error: HTTPException) -> Response:
        return refuse(request, UsageError("There is no such page.", "Go back to Runs."), error.status_code)

    _add_runs(app, site, roots)
    _add_commands(app, site, roots, chat)
    _add_chat(app, site, roots, chat)
    return app


def _add_runs(app: FastAPI, site: Site, roots: Roots) -> None:
    """The addresses that only read."""

    @app.get("/")
    def runs(q: str = "", sort: str = "") -> Response:
        listed = list_runs(roots.runs, roots.holds)
        shown = _sorted([run for run in listed if _is_found(roots, run, q)], sort)
        return site.page("runs", runs=shown, total=len(listed), q=q, sort=sort)

    @app.get("/run")
    def run(path: str = "", q: str = "") -> Response:
        return _run_page(site, roots, roots.run(path), q)

    @app.get("/compare")
    def compare(request: Request, q: str = "") -> Response:
        paths = list(dict.fromkeys(map(roots.run, request.query_params.getlist("path"))))
        if not 2 <= len(paths) <= MOST_RUNS:
            raise UsageError(f"A comparison takes 2 to {MOST_RUNS} runs.", "Tick them under Runs, and press Compare.")
        return site.page("compare", q=q, **comparison_values(roots, paths, q))

    @app.get("/image")
    def image(file: str = "") -> Response:
        try:
            return Response(thumbnail(str(roots.image(file))), media_type="image/jpeg")
        except Malformed as problem:
            raise UsageError(f"The image cannot be shown: {problem.what}.", problem.fix) from None

    @app.get("/download")
    def download(path: str = "", name: str = "") -> Response:
        file = commands.prediction_file(roots, roots.run(path), name)
        return FileResponse(file, filename=name, media_type="application/octet-stream")


def _run_page(site: Site, roots: Roots, run: Path, q: str, **form: Any) -> Response:
    """`form` has what was typed for a prediction, and its error."""
    values: dict[str, Any] = run_values(roots, run, q) | {"data": "", "more": "", "error": None} | form
    files = offered_files(roots) if values["run"].status == "finished" else []
    return site.page("run", 400 if form else 200, q=q, files=files, **values)


def _is_found(roots: Roots, run: Listed, wanted: str) -> bool:
    settings = (f"{key}={setting_as_text(value)}" for key, value in run.settings.items())
    text = " ".join((roots.name_of(run.path), *run.cells().values(), *settings)).casefold()
    return all(word in text or _as_shown(word) in text for word in wanted.casefold().split())


def _as_shown(word: str) -> str:
    """`lr=5e-3` as the table has it."""
    key, equals, value = word.rpartition("=")
    try:
        return f"{key}{equals}{setting_as_text(float(value))}"
    except ValueError:
        return word


def _sorted(runs: list[Listed], sort: str) -> list[Listed]:
    """By a column, or with `-` before it in reverse. Runs that lack the value come last either way."""
    column = sort.lstrip("-")

    def value(run: Listed) -> Any:
        if column in ("score", "rank"):  # within each set of held-out rows, since only those can be ranked
            return run.rank and (len(run.place.partition(":")[0]), run.place.rpartition(":")[0], run.rank)
        return {"run": str(run.path), "age": -run.modified}.get(column) or run.cells().get(column)

    with_value = sorted(filter(value, runs), key=value, reverse=sort.startswith("-"))
    return [*with_value, *(run for run in runs if not value(run))]


def _add_commands(app: FastAPI, site: Site, roots: Roots, chat: Chat) -> None:
    """The addresses that start and stop work. A form's fields are in the address, so a reload loses nothing."""

    def form_page(form: dict[str, str], proposal: Proposal | None) -> Response:
        command = commands.as_shell(proposal.words) if proposal else ""
        options = {"files": offered_files(roots), "methods": get_args(Method), "defaults": Config()}
        status = 400 if proposal and proposal.error else 200
        return site.page("new", status, form=form, proposal=proposal, command=command, **options)

    def form_of(request: Request) -> dict[str, str]:
        return {name: request.query_params.get(name, "") for name in FIELDS}

    @app.get("/new")
    def new(request: Request) -> Response:
        form = form_of(request)
        return form_page(form, propose(roots, form) if any(form.values()) else None)

    @app.post("/new")
    async def start(request: Request) -> Response:
        form = form_of(request)
        proposal = await run_in_threadpool(propose, roots, form)
        if proposal.run is None:
            return form_page(form, proposal)
        await chat.close()  # the plan counts on the device's whole memory
        commands.train(roots, proposal.words, proposal.run)
        return site.to_run(proposal.run)

    @app.post("/resume")
    async def resume(path: str = "") -> Response:
        run = roots.run(path)
        await chat.close()
        commands.train(roots, commands.resume_words(roots, run), run)
        return site.to_run(run)

    @app.post("/stop")
    def stop(path: str = "") -> Response:
        run = roots.run(path)
        commands.stop(roots, run)
        return site.to_run(run)

    @app.post("/predict")
    async def predict(path: str = "", data: str = "", more: str = "", suffix: str = ".csv") -> Response:
        run = roots.run(path)
        await chat.close()
        try:
            await run_in_threadpool(commands.predict, roots, run, data.strip(), more, suffix)
        except FinetuneError as error:
            return _run_page(site, roots, run, "", data=data, more=more, error=error)
        return site.to_run(run, "#predict")

    @app.put("/upload")
    async def upload(request: Request, name: str = "") -> Response:
        size = int(request.headers.get("content-length", 0))
        return JSONResponse({"path": await store_upload(roots, name, size, request.stream())})


def _add_chat(app: FastAPI, site: Site, roots: Roots, chat: Chat) -> None:
    @app.get("/try")
    def try_out(path: str = "") -> Response:
        finished = [run for run in list_runs(roots.runs, roots.holds) if run.status == "finished"]
        run = read_run(roots.run(path)) if path else next(iter(finished), None)
        if run and run.status != "finished":
            raise UsageError(f"{path} has no model to try, since it is {run.status}.", "Let it finish, or resume it.")
        takes_images = bool(run and RunFolder(run.path).prompting().vision)
        return site.page("try", run=run, finished=finished, takes_images=takes_images)

    @app.post("/answers")
    async def answers(request: Request, path: str = "") -> Response:
        """Each line holds one side's whole answer so far, as messages and as HTML."""
        run = roots.run(path)
        if not 0 < int(request.headers.get("content-length", 0)) <= _MOST_CHAT_BYTES:
            raise UsageError(
                f"A chat may have {_MOST_CHAT_BYTES >> 20} MiB at most.", "Clear it, or use smaller images."
            )
        try:
            histories = {side: list((await request.json())[side]) for side in ("tuned", "base")}
        except (ValueError, LookupError, TypeError):
            raise UsageError("The chat cannot be read.", "Reload the page.") from None
        parts: Any = site.templates.get_template("parts.html.jinja").module

        async def lines() -> AsyncIterator[str]:
            async for update in chat.ask(run, histories):
                if "messages" in update:
                    update["html"] = str(parts.episode({"messages": update["messages"], "limit": None}, 20_000))
                yield json.dumps(update) + "\n"

        return StreamingResponse(lines(), media_type="application/x-ndjson")
