"""Every key, its type and its default. docs/configuration.md is generated from here."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PrivateAttr, field_validator, model_validator

from finetune.common.errors import ConfigError, suggest
from finetune.common.findings import GUARDS
from finetune.config.command import as_command
from finetune.config.traits import (
    OBJECTIVES,
    OPTIMIZERS,
    SHARDING,
    ObjectiveName,
    OptimizerName,
    OptimizerTraits,
    RowKind,
    Strategy,
    Traits,
)
from finetune.config.values import (
    FILE_AND_NAME,
    METRICS,
    MOST,
    REWARDS,
    Auto,
    Card,
    Count,
    Frozen,
    Names,
    NonNegative,
    Positive,
    Share,
    Whole,
    Words,
    listed,
    parse_hardware,
    parse_scorer,
)

# Keys that are each valid, but contradict one another or have no effect under the objective.

_MOST_RANKS = 8192
NAME_A_REWARD = "Set reward.functions to exact_match, number, json, FILE.py:FUNCTION or model:HUB_ID:LABEL."


def check_sections(config: Config) -> None:
    per_node = config.launch.processes if config.launch.processes != "auto" else 1
    if max(per_node, parse_hardware(config.hardware)[0]) * config.launch.nodes > _MOST_RANKS:
        raise ConfigError(
            f"This job would have over {_MOST_RANKS:,} ranks.", "Check hardware, launch.processes and launch.nodes."
        )
    several_ranks = config.launch.processes not in ("auto", 1) or config.launch.nodes > 1
    if config.strategy == "single" and several_ranks:
        raise ConfigError("strategy=single contradicts launching several ranks.", "Set strategy=auto.")
    if config.eval.every and config.eval.per_epoch:
        raise ConfigError("eval.every contradicts eval.per_epoch.", "Keep one; eval.per_epoch=null clears it.")
    if config.train.offload_activations is True and config.train.recompute in ("none", 0):
        raise ConfigError(
            "train.offload_activations=true contradicts train.recompute=none: only recomputed layers offload.",
            "Set train.recompute=all.",
        )
    for key, is_set in (("patience", config.eval.patience), ("keep_best", config.eval.keep_best is True)):
        if is_set and not (config.data.eval_path or config.data.eval_fraction):
            raise ConfigError(f"eval.{key} needs held-out data.", "Set data.eval_fraction or data.eval_path.")
    if config.eval.patience and not (config.eval.every or config.eval.per_epoch):
        raise ConfigError("eval.patience needs evaluations during training.", "Set eval.every or eval.per_epoch.")


def check_objective(config: Config) -> None:
    rows, changed = config.traits.rows, config.preference.model_dump(exclude_defaults=True)
    is_judged = rows in ("pairs", "labelled")
    has_teacher = config.traits.has_teacher
    has_rewards = rows == "prompts" and not has_teacher
    used_rollout_keys = set(Rollout.model_fields) if has_rewards else set()
    if has_teacher:
        used_rollout_keys = {"max_tokens", "samples", "temperature"} if rows == "prompts" else {"max_tokens"}

    def names(key: str) -> bool:
        return any(getattr(source, key) for source in (config.data, *config.data.mix))

    without_effect = {
        "data.chosen": rows != "pairs" and names("chosen"),
        "data.rejected": rows != "pairs" and names("rejected"),
        "data.label": config.reads in ("pairs", "prompts") and names("label"),
        "data.response": rows == "pairs" and names("response"),
        "data.text": is_judged and names("text"),
        "preference.beta": not is_judged and "beta" in changed,
        "preference.sft_weight": not is_judged and "sft_weight" in changed,
        "preference.margin": config.objective != "simpo" and "margin" in changed,
        "preference.undesirable_weight": config.objective != "kto" and "undesirable_weight" in changed,
        # Its weight is right only where the loss is a mean over tokens.
        "train.router_loss": config.objective != "sft" and config.train.router_loss,
        "reward.functions": not has_rewards and config.reward.functions,
        "reward.completions": not has_rewards and config.reward.completions != "content",
        **{f"rollout.{key}": key not in used_rollout_keys for key in config.rollout.model_dump(exclude_defaults=True)},
        **{f"teacher.{key}": not has_teacher for key in config.teacher.model_dump(exclude_defaults=True)},
    }
    if has_teacher:
        without_effect["teacher.top_k"] = rows == "prompts" and config.teacher.top_k != Teacher().top_k
    objective = f"objective={config.objective}" + (f" teacher.answers={config.teacher.answers}" if has_teacher else "")
    for key in (key for key, is_set in without_effect.items() if is_set):
        fix = f"Remove it, or add '~{key}' if a recipe sets it; or choose another objective."
        raise ConfigError(f"{key} does not go with {objective}.", fix)
    if has_teacher and not (config.teacher.name or config.teacher.system):
        fix = "Set teacher.name to a model or a run, or teacher.system to a prompt that the model is to learn."
        raise ConfigError(f"objective={config.objective} needs a teacher.", fix)
    if has_rewards and config.rollout.samples == 1:
        raise ConfigError(f"{objective} compares the samples of a prompt.", "Set rollout.samples=2 or more.")
    if config.objective == "kto" and config.train.batch_size == 1:
        raise ConfigError("objective=kto compares the rows of a step.", "Set train.batch_size=2 or more.")
    if rows == "prompts" and config.train.lr == "search":
        what = f"train.lr=search does not go with {objective}, whose short trials are mostly noise."
        raise ConfigError(what, "Compare whole runs: finetune -m train.lr=1e-5,3e-5,1e-4")
    if has_rewards and not (config.reward.functions or config.rollout.tools):  # a class of tools may give its own
        raise ConfigError(f"objective={config.objective} needs a reward.", NAME_A_REWARD)
    if config.rollout.tools and names("text"):
        raise ConfigError("rollout.tools needs questions, and data.text is plain text.", "Set data.prompt instead.")
    for key in ("max_turns", "tool_seconds"):
        if key in config.rollout.model_dump(exclude_defaults=True) and not config.rollout.tools:
            raise ConfigError(f"rollout.{key} has no effect without tools.", "Remove it, or set rollout.tools.")
    if rows == "prompts" and config.strategy != "auto" and SHARDING[config.strategy].weights:
        what = f"{objective} cannot run under ZeRO-3, where each sampled token would gather every weight."
        raise ConfigError(what, "Set strategy=auto. For a model that does not fit one card, try method=qlora.")


# Every key, its type and its default. docs/configuration.md is generated from here.

NEWEST_RECIPE_FORMAT = 2

Method = Literal["qlora", "lora", "lora8bit", "full"]
Dtype = Literal["bf16", "fp16", "fp32"]


def is_no_template_option(name: str) -> bool:
    """Whether this cannot be a variable of a chat template, or is one that rendering sets."""
    taken = ("messages", "conversations", "tools", "chat_template", "add_generation_prompt", "continue_final_message")
    return not name.isidentifier() or name in taken


class Model(Frozen):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hub id, a model folder, or an earlier run to go on from."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    chat_template: str | None = None
    """`chatml`, `plain` or a Jinja file, in place of the model's own."""
    new_tokens: Names = ()
    """Tokens to add to the vocabulary. Their embeddings are trained under every method."""
    shape: dict[str, Any] | None = None
    """The model's `config.json`, for planning without access to it. `model=NAME` sets it; `model.name` discards it."""


class Lora(Frozen):
    r: Annotated[Count, Field(le=2**16)] = 16
    """The adapter's rank. A higher one can learn more, and takes more memory."""
    alpha: Positive = 32
    """The update is scaled by `alpha / r`."""
    dropout: Share = 0
    """The dropout on the adapter's input. Above 0, results depend on packing and on the number of devices."""
    targets: Names = ()
    """Layer names, such as `q_proj,v_proj`. The default, `all-linear`, has no router; add `experts` for routed ones."""
    rslora: bool = False
    """Use rsLoRA, which scales the update by `alpha / sqrt(r)`."""
    dora: bool = False
    """Use DoRA, which learns the magnitude of each weight row apart from its direction."""


class Source(Frozen):
    path: str | None = None
    """A file, folder, glob or Hub data set. By default a bundled sample."""
    text: str | None = None
    """The column of plain text."""
    prompt: str | None = None
    """The column of prompts. `a+b` joins two, and `a+b?` the second where there is one."""
    prompt_template: str | None = None
    """A prompt built from columns: `Context: {context} Question: {question}`."""
    response: str | None = None
    """The column of answers."""
    messages: str | None = None
    """The column of conversations."""
    chosen: str | None = None
    """The column of the better answers of pairs."""
    rejected: str | None = None
    """The column of the worse answers of pairs."""
    label: str | None = None
    """The column that says whether an answer is good. Under `sft`, only the good ones are then learned."""
    images: str | None = None
    """The column of [images](images.md), if it is not found by itself. `a+b` takes two."""
    system: str | None = None
    """A system prompt for conversations that have none."""
    system_column: str | None = None
    """The column of system prompts, if it has another name than `system`."""
    ignore: Names = ()
    """Columns to leave unread, though their names would put them into a prompt or leave their row out."""
    template_options: dict[str, JsonValue] | None = None
    """Arguments of the chat template, as `{enable_thinking: false}`. A `chat_template_kwargs` column beats them."""
    encoding: str | None = None
    """The text encoding, such as `cp1250`. Detected by default."""
    delimiter: str | None = None
    """The table's delimiter: one character, or `tab`. Detected by default."""
    subset: str | None = None
    """The one sheet of a workbook or list of a JSON file to read, or the configuration of a Hub data set."""
    split: str = "train"
    """The split to train on, where data names its splits; `all`, or a part such as `train[:90%]`."""

    @property
    def names_columns(self) -> bool:
        return any((self.text, self.messages, self.prompt, self.prompt_template, self.response))

    @field_validator("template_options")
    @classmethod
    def _free_names(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        if name := next(filter(is_no_template_option, options or ()), None):
            raise ValueError(f"Input should not set {name}")
        return options

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            b"\xff".decode(value or "utf-8", "replace")  # hex and idna are codecs too
            return value and codecs.lookup(value).name
        except (LookupError, ValueError):
            raise ValueError("Input should be an encoding such as utf-8 or cp1252") from None

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        value = "\t" if value in ("tab", "\\t") else value
        if value is not None and (len(value) != 1 or value in '"\r\n'):
            raise ValueError("Input should be one character, or tab")
        return value

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        rivals = ("text", "messages", "prompt", "prompt_template"), ("text", "messages", "response"), ("text", "system")
        for keys in (*rivals, ("text", "images")):
            given = [f"data.{key}" for key in keys if getattr(self, key) is not None]
            if len(given) > 1:
                raise ConfigError(f"{given[0]} contradicts {given[1]}.", f"Keep one; {given[0]}=null clears the first.")
        return self


class WeightedSource(Source):
    path: str
    weight: Positive | None = 1


class Data(Source):
    mix: tuple[WeightedSource, ...] = ()
    """Several sources in place of `data.path`, each with any of the keys above; joined, unless they have a `weight`."""
    eval_path: str | None = None
    """Held-out data, read like `data.path`."""
    eval_split: str = "test"
    """The split that is held out, where data names its splits."""
    eval_fraction: Share | Auto = "auto"
    """The share to hold out. `auto` is a tenth, up to 1,000; none of fewer than 50, or beside other held-out data."""
    max_length: Count | Auto = "auto"
    """Tokens per example, or per prompt if that is all. `auto` holds the longest, up to the model's context."""
    image_size: Annotated[Count, Field(ge=32, le=8192)] | Auto = "auto"
    """The longest side in pixels at which images are read. `auto` follows the first ones, from 512 to 1,024."""
    overlong: Literal["error", "truncate", "drop"] = "error"
    """What happens to a longer conversation. Plain text is cut into blocks, of 2,048 tokens under `auto`."""
    control_tokens: Names = ()
    """Tokens such as `<|fim_middle|>` that a cell's text may become, or `all`. Otherwise it stays text."""
    on_bad_row: Literal["error", "skip"] = "error"
    """Stop at a malformed row, or skip and count it."""

    @property
    def overlong_rows(self) -> Literal["truncate", "drop"]:
        """What becomes of those that `error` lets pass: a few beyond the context, or any if its guard is skipped."""
        if self.overlong == "error":
            return "drop" if self.max_length == "auto" else "truncate"
        return self.overlong

    @property
    def expects_images(self) -> bool:
        """Whether a key says so. That decides where there is no data to look at."""
        return bool(self.images) or self.image_size != "auto"

    @property
    def usual_system(self) -> str | None:
        """The system prompt that the model is used with: the one that all sources of a mix have, or else this one's."""
        systems = {source.system or self.system for source in self.mix}
        return systems.pop() if len(systems) == 1 else self.system

    @field_validator("mix")
    @classmethod
    def _joined_unless_weighted(cls, mix: tuple[WeightedSource, ...]) -> tuple[WeightedSource, ...]:
        if any("weight" in source.model_fields_set for source in mix):
            return mix
        return tuple(source.model_copy(update={"weight": None}) for source in mix)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.mix and self.path:
            raise ConfigError("data.mix contradicts data.path.", "List that path in data.mix too.")
        if self.eval_path and self.eval_fraction not in (0, "auto"):
            raise ConfigError("data.eval_path contradicts data.eval_fraction.", "Set data.eval_fraction=0.")
        if self.max_length == 1:
            raise ConfigError("data.max_length=1 leaves nothing to predict.", "Set it to 2 or more.")
        return self


class Train(Frozen):
    epochs: Positive | Auto = "auto"
    """How many times to go through the data. `auto` is more for [fewer examples](results.md#the-defaults)."""
    max_steps: Count | None = None
    """The number of steps to train for, in place of `epochs`. The data is repeated as needed."""
    batch_size: Count | Auto = "auto"
    """Examples, pairs or prompts per optimizer step, over all devices. `auto` is 16, or less for few examples."""
    lr: Positive | Literal["auto", "search"] = "auto"
    """The peak learning rate. `auto` follows the model and the run; `search` [measures it](results.md#searching)."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate falls after the warm-up."""
    warmup: NonNegative = 0.03
    """Warm-up as a share of the steps if below 1, and otherwise as a number of steps."""
    optimizer: OptimizerName = "adamw"
    """PyTorch's fused AdamW, or one from bitsandbytes."""
    weight_decay: NonNegative = 0
    """AdamW's weight decay. It applies to matrices, and not to norms or biases."""
    max_grad_norm: NonNegative = 1
    """Clip the gradient to this norm; 0 switches clipping off."""
    router_loss: NonNegative = 0
    """The weight of a mixture of experts' load-balancing loss."""
    seed: Whole = 0
    """Fixes the adapter's start, the order of examples and the held-out split."""
    pack_tokens: Count | Auto = "auto"
    """Tokens per forward pass. A longer example gets its own pass."""
    recompute: Whole | Literal["auto", "all", "none"] = "auto"
    """How many layers recompute their activations in the backward pass."""
    offload_activations: bool | Auto = "auto"
    """Keep the inputs of recomputed layers in host memory."""
    share_prefix: bool = True
    """Compute a prefix common to a pack's examples once."""
    kernels: Literal["auto", "fused", "plain"] = "auto"
    """`fused` compiles small kernels, which takes a minute once. `auto` does so where the run repays it."""
    save_every: Count | None = None
    """Write a checkpoint every this many steps."""
    save_minutes: Positive | None = 15
    """Write a checkpoint when the last is this old."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints to keep."""

    @property
    def optimizer_traits(self) -> OptimizerTraits:
        return OPTIMIZERS[self.optimizer]


class Preference(Frozen):
    beta: Positive | Auto = "auto"
    """How sharply the loss tells the answers apart. `auto` is 2 for `simpo`, and otherwise 0.1."""
    margin: NonNegative = 0.5
    """For `simpo`: the margin by which the chosen answer should win, γ."""
    sft_weight: NonNegative = 0
    """The weight of a likelihood term on the good answers, which keeps them from becoming unlikely."""
    undesirable_weight: Positive | Auto = "auto"
    """For `kto`: the weight of a bad answer, where a good one has 1. `auto` balances the two sides."""


class Reward(Frozen):
    functions: Names = ()
    """For `grpo`: `exact_match`, `number`, `math`, `json`, `FILE.py:FUNCTION` or `model:HUB_ID[:LABEL]`."""
    weights: Annotated[tuple[Annotated[float, Field(ge=-MOST, le=MOST)], ...], BeforeValidator(listed)] = ()
    """The weight of each reward function, 1 by default. A sample's reward is the weighted sum."""
    completions: Literal["content", "whole"] = "content"
    """What is scored: the answer alone, or the whole sample with its reasoning and its calls."""

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        for text in self.functions:
            parse_scorer(text, "reward.functions", REWARDS)
        if self.weights and len(self.weights) != len(self.functions):
            what = f"reward.weights has {len(self.weights)} values for {len(self.functions)} functions."
            raise ConfigError(what, "Give one for each, or set reward.weights=null.")
        return self


class Rollout(Frozen):
    samples: Annotated[Count, Field(le=1024)] = 8
    """How many answers are sampled for each prompt. `grpo` compares them with one another."""
    max_tokens: Annotated[Count, Field(le=2**20)] = 256
    """The most tokens of a sample, with its tools' results, or of a teacher's answer. A longer one is cut off."""
    temperature: Annotated[Positive, Field(ge=0.01, le=100)] = 1
    """The sampling temperature."""
    kl: NonNegative = 0
    """The weight of a term that keeps the model near what it was before step 1."""
    tools: Names = ()
    """[Tools](tools.md) that the model may call, each as `FILE.py:NAME`: a function, a list of them, or a class."""
    max_turns: Annotated[Count, Field(ge=2, le=1000)] = 4
    """How many turns the model may write in an episode, with its last answer."""
    tool_seconds: Annotated[Positive, Field(le=86400)] = 30
    """How long a call may take. After that, its result is an error."""

    @field_validator("tools")
    @classmethod
    def _in_files(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for text in names:
            if not FILE_AND_NAME.fullmatch(text):
                raise ConfigError(f"rollout.tools names no tool: {text}.", "Write it as FILE.py:FUNCTION.")
        return names


class Teacher(Frozen):
    name: str | None = None
    """For [`distill`](distillation.md): a Hub id, a model folder or a run. By default, the model before step 1."""
    system: str | None = None
    """A system prompt that only the teacher sees."""
    answers: Literal["auto", "data", "teacher", "student"] = "auto"
    """Whose answers are learned on. `auto` is `data` if the rows have answers, and otherwise `teacher`."""
    top_k: Count = 32
    """How many of the teacher's likeliest tokens are stored for each token of an answer."""


class Eval(Frozen):
    every: Count | None = None
    """Evaluate every this many steps, besides before the first and after the last."""
    per_epoch: Count | None = None
    """Evaluate this many times an epoch."""
    patience: Count | None = None
    """Stop after this many evaluations without a better held-out loss."""
    keep_best: bool | Auto = "auto"
    """Save the weights with the best held-out loss. `auto` does so under `sft`, if the last are clearly worse."""
    max_examples: Count | None = None
    """Score only this many held-out examples during the run. A short run sets it for the split that `auto` makes."""
    samples: Whole = 2
    """How many prompts are answered before and after training, for the report."""
    metrics: Names = ("exact_match",)
    """For `finetune eval`: `exact_match`, `f1`, `rouge`, `chrf`, `number`, `math`, `json` or `FILE.py:FUNCTION`."""

    @property
    def may_go_back(self) -> bool:
        """Whether the saved weights may be those of an earlier evaluation."""
        return bool(self.keep_best and (self.every or self.per_epoch))

    @field_validator("metrics")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for text in names:
            parse_scorer(text, "eval.metrics", METRICS)
        return names


class Track(Frozen):
    tensorboard: bool = False
    """Log to `logs/tensorboard` in the run folder."""
    wandb: str | None = None
    """The Weights & Biases project to log to."""
    mlflow: str | None = None
    """The MLflow experiment to log to."""


class Guards(Frozen):
    skip: Names = ()
    """Guards to switch off, by name."""
    stall_minutes: Positive = 30
    """How long the ranks may go without progress."""

    @field_validator("skip")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in GUARDS:
                raise ConfigError(f"guards.skip names no guard: {name}.", suggest(name, GUARDS))
        return names


class Launch(Frozen):
    processes: Count | Auto = "auto"
    """The number of training processes on this machine. `auto` is one per GPU, or one on a CPU."""
    nodes: Count = 1
    """The number of machines in the job. Run the same command on each."""
    node_rank: Whole | None = None
    """This machine's number among the job's machines, from 0."""
    address: str | None = None
    """The first machine's host name or address."""
    port: Annotated[Count, Field(lt=65536)] = 29500
    """The port on which several machines meet."""
    hostfile: str | None = None
    """One host a line, optionally with `slots=N`, in place of `processes`, `nodes`, `node_rank` and `address`."""


class Slurm(Frozen):
    partition: str | None = None
    """The partition for `finetune submit`."""
    account: str | None = None
    """The account to charge."""
    gpu_type: str | None = None
    """The type of card to ask for, as `sinfo -o %G` names it, such as `a100`."""
    options: Words = ()
    """More directives for sbatch, such as `--qos=high --constraint=nvlink`."""
    time: str = "04:00:00"
    """The time limit of each attempt; the job requeues itself until it is done."""
    signal_seconds: Count | Auto = "auto"
    """How long before the limit to save and requeue. `auto` allows for a step and a checkpoint, and at least 300."""
    container: str | None = None
    """An Apptainer image to run in."""


class Config(Frozen):
    description: str = ""
    """A line that describes the recipe in the list of `finetune recipes`."""
    method: Method = "qlora"
    """What is trained: an adapter on 4-bit, 16-bit or 8-bit weights, or all of the weights."""
    objective: ObjectiveName = "sft"
    """What teaches: answers, [preferences](preferences.md), [rewards](rewards.md) or a [model](distillation.md)."""
    precision: Dtype | Auto = "auto"
    """The compute dtype. Every other dtype follows from it."""
    strategy: Strategy | Auto = "auto"
    """How devices share the work. `auto` is the fastest that fits."""
    hardware: str = "auto"
    """`auto`, `cpu`, or count and card, such as `4x3080`. For another card, its size and generation: `2x48gb_ada`."""
    cards: dict[str, Card] = {}  # noqa: RUF012 (pydantic copies it)
    """Cards of your own, by name. `hardware` fills this from the `hardware/` folder of `--config-dir`."""
    miniature: bool = False
    """Run the same architecture and plan, shrunk, with random weights, on this machine."""
    output: str | None = None
    """The run folder. By default one under `runs/`, named after the job."""
    model: Model = Model()
    lora: Lora = Lora()
    data: Data = Data()
    train: Train = Train()
    preference: Preference = Preference()
    reward: Reward = Reward()
    rollout: Rollout = Rollout()
    teacher: Teacher = Teacher()
    eval: Eval = Eval()
    track: Track = Track()
    guards: Guards = Guards()
    launch: Launch = Launch()
    slurm: Slurm = Slurm()
    _notes: list[str] = PrivateAttr(default_factory=list)
    _given: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        """What the user should know about how the recipe was read."""
        return self._notes

    @property
    def given(self) -> dict[str, Any]:
        """The recipe and the overrides that it was composed from."""
        return self._given

    def command(self, changes: Mapping[str, Any] | None = None, without: Sequence[str] = ()) -> str:
        """The command line that gives this config, or one with these changes."""
        given = {key: value for key, value in self.given.items() if key not in without}
        return as_command(given | dict(changes or {}))

    @property
    def batch_size(self) -> int:
        """`plan/defaults.py` replaces `auto` once the data is known. Until then it stands for the largest choice."""
        return 16 if self.train.batch_size == "auto" else self.train.batch_size

    @property
    def epochs(self) -> float:
        return 1 if self.train.epochs == "auto" else self.train.epochs

    @property
    def published_learning_rate(self) -> float:
        return self.traits.full_lr if self.method == "full" else self.traits.adapter_lr

    @property
    def beta(self) -> float:
        if self.preference.beta == "auto":
            return self.traits.beta
        return self.preference.beta

    @property
    def traits(self) -> Traits:
        traits = OBJECTIVES[self.objective].traits
        if traits.has_teacher and self.teacher.answers == "student":
            return traits._replace(rows="prompts", follows_job=False)
        return traits

    @property
    def reads(self) -> RowKind:
        """What the data must hold. That is the objective's rows, unless a teacher first answers them."""
        return "prompts" if self.teacher.answers == "teacher" else self.traits.rows

    @property
    def sequences(self) -> int:
        """The number of sequences in one row."""
        return {"pairs": 2, "prompts": self.rollout.samples}.get(self.traits.rows, 1)

    def updated(self, values: dict[str, Any]) -> Config:
        """A validated copy with some dotted keys changed."""
        tree = self.model_dump(exclude_unset=True)
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
        config = Config.model_validate(tree)
        config.notes.extend(self.notes)
        return config

    def as_recipe(self) -> dict[str, Any]:
        """Every key, as a tree that composes to this config again."""
        return self.model_dump(mode="json", exclude={"lora"} if self.method == "full" else set())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_sections(self)
        check_objective(self)
        return self
