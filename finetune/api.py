"""The verbs, shared by the command line and notebooks. Each imports what it needs, so `import finetune` is instant."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune.bench.benchmark import Benchmark
    from finetune.common.findings import Finding
    from finetune.config.importers.account import Imported
    from finetune.config.schema import Config
    from finetune.data.report import DataReport
    from finetune.evaluation.result import Evaluation
    from finetune.exporters.result import Export
    from finetune.guards.doctor import Diagnosis
    from finetune.inference.run import Run
    from finetune.launch.slurm import Submission
    from finetune.launch.sweep import Sweep
    from finetune.plan.schema import Plan
    from finetune.prediction.predict import Predictions
    from finetune.run.listing import Runs
    from finetune.serving.serve import Server
    from finetune.ui.server import Page

Location = str | os.PathLike[str]
Overrides = Mapping[str, Any]


def train(
    recipe: Location | None = None,
    *,
    data: Any = None,
    overrides: Overrides | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    quiet: bool = False,
) -> Run:
    """Plan, guard, train, save and verify; called again, it resumes.

    `data` is a path, a list, a DataFrame or a Dataset. `callback` gets each line of `metrics.jsonl` as a dict.
    """
    config = _config(recipe, data, overrides)
    from finetune.launch import training

    return training.train(config, quiet, callback)


def plan(recipe: Location | None = None, *, data: Any = None, overrides: Overrides | None = None) -> Plan:
    """What would run, and whether it fits. Needs no weights and no GPU."""
    config = _config(recipe, data, overrides)
    from finetune.prepare.pipeline import plan_only, topology_of

    return plan_only(config, topology_of(config))


def data(
    recipe: Location | None = None,
    *,
    data: Any = None,
    overrides: Overrides | None = None,
    dump: Location | None = None,
    show: int = 3,
) -> DataReport:
    """What the model will see, with `show` examples spelt out. Needs only the tokenizer."""
    config = _config(recipe, data, overrides)
    from finetune.prepare.preview import preview

    return preview(config, dump, show)


def check(
    recipe: Location | None = None, *, data: Any = None, overrides: Overrides | None = None, quiet: bool = False
) -> tuple[Finding, ...]:
    """Every guard, the rehearsal included, and no training. Returns the warnings."""
    config = _config(recipe, data, overrides)
    from finetune.launch import training

    return training.check(config, quiet)


def fetch(recipe: Location | None = None, *, data: Any = None, overrides: Overrides | None = None) -> None:
    """Download and tokenize all that the job needs, so that it can run with `HF_HUB_OFFLINE=1`."""
    config = _config(recipe, data, overrides)
    from finetune.prepare.preview import fetch_all

    fetch_all(config)


def bench(
    recipe: Location | None = None,
    *,
    data: Any = None,
    overrides: Overrides | None = None,
    compare: Mapping[str, Sequence[Any]] | None = None,
    baseline: str | None = None,
    steps: int = 8,
    repeats: int = 1,
    random_weights: bool = False,
    quiet: bool = False,
) -> Benchmark:
    """Time the job's own steps; also each combination of the values in `compare`, and with `baseline="trl"`, trl."""
    from finetune.config.sweep import combinations

    variants = [
        (values, _config(recipe, data, {**(overrides or {}), **values})) for values in combinations(compare or {})
    ]
    from finetune.bench.benchmark import benchmark

    return benchmark(variants, baseline, steps, repeats, random_weights, quiet)


def sweep(
    recipe: Location | None = None,
    *,
    over: Mapping[str, Sequence[Any]],
    data: Any = None,
    overrides: Overrides | None = None,
    quiet: bool = False,
) -> Sweep:
    """Train each combination of the values in `over`, and rank them by held-out loss."""
    from finetune.config.sweep import combinations

    jobs = [(values, _config(recipe, data, {**(overrides or {}), **values})) for values in combinations(over)]
    from finetune.launch.sweep import run_sweep

    return run_sweep(jobs, quiet)


def submit(
    recipe: Location | None = None, *, data: Any = None, overrides: Overrides | None = None, dry_run: bool = False
) -> Submission:
    """The same run as a SLURM job."""
    config = _config(recipe, data, overrides)
    from finetune.launch import slurm

    return slurm.submit(config, dry_run)


def eval(
    run: Run | Location,
    *,
    data: Any = None,
    overrides: Overrides | None = None,
    max_new_tokens: int | None = None,
    free: bool = False,
) -> Evaluation:
    """The loss and `eval.metrics`, tuned beside base, on the held-out split or on `data`."""
    from finetune.config.keys import flatten
    from finetune.inference.options import Decoding
    from finetune.inference.run import existing_folder

    Decoding.of(1 if max_new_tokens is None else max_new_tokens)
    given = flatten(_with_data(data, overrides), "")
    folder = existing_folder(_run(run), given)
    from finetune.evaluation.evaluate import evaluate
    from finetune.inference.tuned import Tuned

    return evaluate(Tuned(folder, given), given, max_new_tokens, free)


def generate(
    run: Run | Location,
    prompt: Any,
    *,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    images: Any = None,
    overrides: Overrides | None = None,
) -> Any:
    """The answer to a prompt or a list of messages, or the answers to a list of either. Greedy by default."""
    options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
    return _run(run).generate(prompt, images=images, overrides=overrides, **options)


def predict(
    run: Run | Location,
    *,
    to: Location,
    data: Any = None,
    overrides: Overrides | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    free: bool = False,
    schema: Location | Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Predictions:
    """Write every row of `data` with its `prediction`, as `.csv`, `.xlsx` or `.jsonl`. Called again, it resumes.

    A classifier gives one of its labels and a `confidence`, unless `free` lets it write any text. With `schema`, which
    is a JSON schema or its file, every answer is JSON that follows it.
    """
    from finetune.common.files import expanded
    from finetune.config.keys import flatten
    from finetune.inference.options import Decoding, read_schema
    from finetune.inference.run import existing_folder
    from finetune.prediction import predict as predicting

    names = [name for name in getattr(getattr(data, "index", None), "names", ()) if name]
    if names and hasattr(data, "columns") and not set(names) & set(data.columns):  # a DataFrame's ids come back too
        data = data.reset_index()
    decoding, given = Decoding.of(max_new_tokens, temperature, top_p, seed), flatten(_with_data(data, overrides), "")
    definition = None if schema is None else read_schema(schema)
    return predicting.predict(existing_folder(_run(run), given), given, expanded(to), decoding, definition, free, quiet)


def serve(
    run: Run | Location,
    *more_runs: Run | Location,
    host: str = "127.0.0.1",
    port: int = 8000,
    background: bool = False,
    free: bool = False,
    overrides: Overrides | None = None,
) -> Server:
    """Answer OpenAI's API until interrupted. With `background`, return at once; the result has `url` and `stop()`.

    Several adapters on one base share its weights, and a request's `model` chooses among them.
    """
    from finetune.common.display import say
    from finetune.inference.run import existing_folder, only_base
    from finetune.serving.serve import Server

    given = only_base(overrides)
    server = Server([existing_folder(_run(each), given) for each in (run, *more_runs)], given, host, port, free)
    if not background:
        with server:
            say(f"{server}. Press Ctrl-C to stop.")
            server.wait()
    return server


def runs(folder: Location | None = None) -> Runs:
    """A dict for each run under `folder`, which is `runs` by default, with the settings on which they differ."""
    from finetune.common.errors import UsageError
    from finetune.common.files import expanded
    from finetune.run.listing import Runs, list_runs

    path = expanded("runs" if folder is None else folder)
    if folder is not None and not path.is_dir():
        raise UsageError(f"{path} is not a folder.", "Name the folder that holds your runs.")
    return Runs(path, list_runs(path))


def ui(folder: Location = "runs", *, port: int | None = None, background: bool = False) -> Page:
    """A page on which to start, watch, compare and try the runs under `folder`, until interrupted.

    With `background`, return at once. The result has `url` and `stop()`, and a notebook shows it in a frame.
    """
    from finetune.common.display import say
    from finetune.common.files import expanded
    from finetune.ui.server import Page

    page = Page(expanded(folder), port)
    if not background:
        with page:
            say(f"Open {page.url}\n{page.tunnel}\nPress Ctrl-C to stop the page. Its runs go on without it.")
            page.wait()
    return page


def import_recipe(config: Location, *, to: Location) -> Imported:
    """Write an axolotl or LLaMA-Factory config as a recipe, with an account of each of its keys."""
    from finetune.config.importers.convert import import_config

    return import_config(config, to)


def export(
    run: Run | Location,
    *,
    format: str,
    to: Location,
    base: str = "trained",
    quantize: str | None = None,
    push: str | None = None,
    public: bool = False,
    llama_cpp: Location | None = None,
    overrides: Overrides | None = None,
) -> Export:
    """A model to serve: `merged`, `adapter` or `gguf`, the last through the converter in `llama_cpp` if that is given.

    A quantized run is merged into the weights that it was `trained` on, or with `base` into the `original` ones.
    `push` names a new or empty Hub repository, which is private unless `public`.
    """
    from finetune.inference.run import existing_folder, only_base

    given = only_base(overrides)
    folder = existing_folder(_run(run), given)
    from finetune.exporters import export as exporting

    return exporting.export(folder, format, to, base, quantize, push, public, llama_cpp, given)


def recipes(config_dir: Location | Sequence[Location] | None = None) -> dict[str, str]:
    """The shipped recipes, and those in `config_dir`, each with its description."""
    from finetune.config.recipes import SearchPath, read

    found = SearchPath.of(config_dir).recipes()
    return {name: str(read(path).get("description") or "") for name, path in found.items()}


def doctor() -> Diagnosis:
    """Check the installation."""
    from finetune.guards.doctor import examine

    return examine()


def _config(recipe: Location | None, data: Any, overrides: Overrides | None) -> Config:
    from finetune.config.compose import compose

    return compose(None if recipe is None else os.fspath(recipe), _with_data(data, overrides))


def _with_data(data: Any, overrides: Overrides | None) -> Overrides:
    """Rows and functions that were given in Python become files, which is how ranks and later runs find them."""
    given = {key: _stored(key, value) for key, value in (overrides or {}).items()}
    return given | ({} if data is None else {"data.path": _stored("data.path", data)})


def _stored(key: str, value: Any) -> Any:
    if key in ("data", "reward", "eval", "rollout") and isinstance(value, Mapping):
        return {name: _stored(f"{key}.{name}", each) for name, each in value.items()}
    if key in ("data.path", "data.eval_path") and not isinstance(value, str | int | float | None):
        from finetune.data.sources import store_rows

        return os.fspath(value if isinstance(value, os.PathLike) else store_rows(value))
    if key in ("reward.functions", "eval.metrics", "rollout.tools") and (
        callable(value) or isinstance(value, list | tuple)
    ):
        from finetune.scoring.callables import store_callable

        return [store_callable(each) if callable(each) else each for each in ([value] if callable(value) else value)]
    return value


def _run(run: Run | Location) -> Run:
    from finetune.inference.run import Run

    return run if isinstance(run, Run) else Run(run)
