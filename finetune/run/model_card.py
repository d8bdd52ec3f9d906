"""`model/finetune.json` and the model card: what a saved model needs beyond its weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from finetune.common.files import expanded, write_text
from finetune.common.hub import weight_files
from finetune.common.stored import (
    DESCRIPTION,
    REBUILD,
    Digests,
    describe_files,
    digests_of,
    read_record,
    recorded,
    write_record,
)
from finetune.config.command import as_words
from finetune.config.schema import Config, Dtype
from finetune.config.values import Frozen, parse_scorer
from finetune.data.labels import Label
from finetune.data.tokens.prompting import Prompting
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.data.tokens.vision import Vision
from finetune.guards.preflight import versions
from finetune.messages.job import Training
from finetune.plan.schema import Plan
from finetune.scoring.classification import Calibration
from finetune.scoring.verdict import Verdict

_LEAST_CONTEXT = 4096
_QUANTIZATION = {
    "qlora": 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True',
    "lora8bit": "load_in_8bit=True",
}


class SavedModel(Frozen):
    format: int = 1
    base: str
    revision: str | None
    is_chat: bool
    is_templated: bool = False
    system: str | None
    template_options: dict[str, Any] = Field(default_factory=dict)
    has_tools: bool = False
    has_reasoning: bool = False
    vision: Vision | None = None
    context: int | None = None
    """The tokens that a server should make room for. Release 0.1 did not store it, nor the four fields above."""
    labels: tuple[Label, ...] = ()
    """If it is a classifier."""
    calibration: Calibration = Calibration()
    stop_ids: tuple[int, ...]
    compute: Dtype
    vocabulary: Vocabulary
    job: str | None = None
    step: int | None = None
    """Whose weights these are."""
    base_files: Digests = Field(default_factory=dict)
    files: Digests = Field(default_factory=dict)
    adapter_settings: str | None = None
    earlier_adapter: tuple[str, Digests] | None = None
    """Where the adapter was that it went on from, and its weights' digests."""

    @classmethod
    def read(cls, folder: Path) -> SavedModel:
        """Raises Damaged unless the whole folder is as it was written."""
        recorded(folder)
        saved = read_record(folder / DESCRIPTION, REBUILD, cls.model_validate)
        return saved.replace(vocabulary=saved.vocabulary.replace(folder=folder))

    @property
    def uses_template(self) -> bool:
        return self.is_chat or self.is_templated

    @property
    def prompting(self) -> Prompting:
        return Prompting(**self.model_dump(include=set(Prompting.model_fields)))

    def published(self) -> SavedModel:
        """Without the paths of the machine that trained it."""
        vocabulary = self.vocabulary.replace(folder=Path(), template=Path(self.vocabulary.template).name)
        base = self.base if self.revision else Path(self.base).name
        return self.replace(base=base, vocabulary=vocabulary, files={}, adapter_settings=None, earlier_adapter=None)


def describe_model(
    folder: Path,
    job: Training,
    stop_ids: list[int],
    step: int,
    verdict: Verdict | None = None,
    calibration: Calibration | None = None,
) -> None:
    """Last of all, since it records the other files. A checkpoint's model has no verdict and no calibration."""
    write_text(folder / "README.md", _card(job, verdict))
    saved = SavedModel(
        base=job.files.name,
        revision=job.files.commit,
        is_chat=job.is_chat,
        is_templated=job.is_templated,
        **job.prompting.model_dump(),
        context=context_of(job.config, job.plan),
        labels=job.labels,
        calibration=calibration or Calibration(),
        stop_ids=tuple(stop_ids),
        compute=job.plan.precision.compute,
        vocabulary=job.vocabulary.replace(folder=Path()),
        job=job.id,
        step=step,
        base_files=job.files.digests(),
        earlier_adapter=(str(earlier), digests_of(weight_files(earlier))) if (earlier := job.files.adapter) else None,
        **describe_files(folder),
    )
    write_record(folder / DESCRIPTION, saved.model_dump(mode="json"))


def context_of(config: Config, plan: Plan) -> int:
    """Room for the longest example, and no less than servers usually give. All of a model's would fill their memory."""
    answer = config.rollout.max_tokens if config.reads == "prompts" else 0
    wanted = max(plan.workload.max_length + answer, _LEAST_CONTEXT)
    return min(wanted, plan.facts.context or wanted)


def usage(plan: Plan, has_towers: bool, is_adapter: bool, vocabulary: Vocabulary) -> str:
    """The card's section on loading."""
    auto = "AutoModelForMultimodalLM" if has_towers else "AutoModelForCausalLM"
    lines = [
        "# FOLDER is the path or Hub id of these files.",
        "import transformers",
        "tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)",
    ]
    if plan.workload.images:
        lines.append("processor = transformers.AutoProcessor.from_pretrained(FOLDER)")
    if not is_adapter:
        lines.append(f"model = transformers.{auto}.from_pretrained(FOLDER)")
    else:
        lines += ["import peft", "adapter = peft.PeftConfig.from_pretrained(FOLDER)"]
        base = "adapter.base_model_name_or_path, revision=adapter.revision"
        if plan.method in _QUANTIZATION and not plan.facts.quantized_bits:
            options = _QUANTIZATION[plan.method]
            if plan.workload.images:  # only the language model's blocks were quantized
                options += f', llm_int8_skip_modules=["(?!{plan.facts.blocks}).*"]'
            lines.append(f"as_trained = transformers.BitsAndBytesConfig({options})")
            base += ", quantization_config=as_trained"
        lines.append(f"model = transformers.{auto}.from_pretrained({base})")
        if vocabulary.trained_ids:
            lines.append(f"if len(model.get_input_embeddings().weight) <= {max(vocabulary.trained_ids)}:")
            lines.append(f"    model.resize_token_embeddings({vocabulary.size})")
        lines.append("model.generation_config = transformers.GenerationConfig.from_pretrained(FOLDER)")
        lines.append("model = peft.PeftModel.from_pretrained(model, FOLDER)")
    return "## Use\n\n" + "".join(f"    {line}\n" for line in lines)


def _unplaced(name: str) -> str:
    """A file without its folder. An id on the Hub stays whole."""
    is_local = name.startswith(("/", ".", "~")) or "*" in name or expanded(name).exists()
    return Path(name).name if is_local else name


def _verdict_section(verdict: Verdict) -> str:
    """Its advice names no path, since a card gets published."""
    advice = f"`{verdict.command('RUN', 'finetune data KEYS')}`"
    if verdict.settings:
        advice = f"train again with `{' '.join(as_words(verdict.settings))}`"
    return f"## Verdict: {verdict.status}\n\n{' '.join(verdict.lines())}\n\nNext: {advice}\n"


def _card(job: Training, verdict: Verdict | None) -> str:
    config, is_adapter = job.config, job.config.method != "full"
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    header |= {"pipeline_tag": "image-text-to-text"} if job.prompting.vision else {}
    header |= {"base_model": job.files.name} if job.files.commit else {}
    recipe = config.model_dump(
        mode="json",
        exclude_defaults=True,
        include={"method", "objective", "lora", "data", "train", "preference", "reward", "rollout", "teacher"},
    )
    teacher = recipe.get("teacher", {})
    if config.teacher.name:
        teacher["name"] = _unplaced(config.teacher.name)
    if config.teacher.system:  # it is often the user's secret
        teacher["system"] = "(not shown)"
    for section, key in (("reward", "functions"), ("rollout", "tools")):
        if scorers := list(map(parse_scorer, recipe.get(section, {}).get(key, ()))):
            recipe[section][key] = [str(each._replace(source=_unplaced(each.source))) for each in scorers]
    for source in (data := recipe.get("data", {}), *data.get("mix", [])):  # a card gets published; its paths need not
        source |= {key: _unplaced(source[key]) for key in ("path", "eval_path") if source.get(key)}
    settings = yaml.safe_dump({"method": config.method} | recipe, sort_keys=False, allow_unicode=True)
    base = job.files.name if job.files.commit else Path(job.files.name).name
    return "\n".join([
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {base}, fine-tuned\n",
        f"Trained with `finetune` ({config.method}, {job.plan.precision.compute}) on {job.plan.workload.examples:,} "
        f"examples. Base revision: {job.files.commit or 'a local folder'}.\n",
        *["It went on from an earlier adapter, which the recipe below leaves out.\n"] * bool(job.files.adapter),
        *([_verdict_section(verdict)] if verdict else []),
        usage(job.plan, job.plan.facts.tower_parameters > 0, is_adapter, job.vocabulary),
        "## Recipe\n",
        *(f"    {line}" for line in settings.splitlines()),
        "\n## Versions\n",
        *(f"- {name} {version}" for name, version in versions().items()),
        "",
    ])  # fmt: skip
