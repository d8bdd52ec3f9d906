"""Find the teacher that a config names, see how it suits the student, and choose whose answers are learned on."""

from __future__ import annotations

from typing import Any, NamedTuple

from finetune.common.errors import ConfigError, UsageError
from finetune.common.files import cache_folder, digest
from finetune.common.hub import ModelFiles
from finetune.common.stored import DESCRIPTION, cached_record, write_record
from finetune.config.schema import Config, Method, Model
from finetune.config.values import Frozen
from finetune.data.corpus import PreparedData, refuse_unknown_options, sources_of
from finetune.data.labels import Label
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.prompts import Question
from finetune.data.rows.scan import has_answers
from finetune.data.sources import find_files
from finetune.data.teaching import AnswerEncoder, TeacherEncoder, share_vocabulary
from finetune.data.tokens.tokenizer import TokenizerSetup
from finetune.inference.checkpoint_model import locate_model
from finetune.messages.job import TeacherModel
from finetune.plan.facts import TeacherFacts, Workload
from finetune.prepare.going_on import description_and_run
from finetune.prepare.model_source import facts_of, shape_of, teachers_shape


class FoundTeacher(NamedTuple):
    model: TeacherModel
    facts: TeacherFacts
    labels: tuple[Label, ...]
    """The teacher's in the student's tokens, if it is a classifier and writes the answers."""


class _Comparison(Frozen):
    shares_vocabulary: bool
    extra_tokens: int
    labels: tuple[Label, ...]


def with_answers_chosen(config: Config) -> Config:
    """`teacher.answers=auto` takes the rows' own answers, if any source has some."""
    if not (config.traits.has_teacher and config.teacher.answers == "auto"):
        return config
    sources = sources_of(config)[: len(config.data.mix) or 1]
    is_answered = any(has_answers(find_files(source, lambda _: None).files[0], source) for source in sources)
    return config.updated({"teacher.answers": "data" if is_answered else "teacher"})


def find_teacher(config: Config, student: ModelFiles, data: PreparedData) -> FoundTeacher | None:
    if not config.traits.has_teacher:
        return None
    if config.teacher.system and (data.report.kind != "chat" or data.is_templated):
        fix = "Give the rows as questions or conversations, without data.text."
        raise ConfigError("teacher.system needs conversations, and the data is plain text.", fix)
    method: Method | None = config.method
    setup = data.setup
    model = TeacherModel(files=student, vocabulary=data.vocabulary, id=_id_of(student, setup))
    if config.teacher.name:
        model, setup, method = _locate(config, config.teacher.name)
        refuse_unknown_options(sources_of(config), data.setup, setup)

    comparison = _compare(config, model, setup, data.setup)
    if not comparison.shares_vocabulary and config.teacher.answers != "teacher":
        what = f"The teacher has another vocabulary, so teacher.answers={config.teacher.answers} cannot be learned."
        fix = "Set teacher.answers=teacher, which learns its text by the supervised loss, or choose a related teacher."
        raise ConfigError(what, fix, "its probabilities are for other tokens than the student's")
    writes_labels = bool(model.labels) and config.teacher.answers == "teacher"
    facts = TeacherFacts(
        name=config.teacher.name,
        facts=facts_of(model.files.folder, _as_model(config)),
        method=method,
        extra_tokens=comparison.extra_tokens,
        shares_vocabulary=comparison.shares_vocabulary,
        longest_label=max(len(label.ids) for label in comparison.labels) if writes_labels else None,
    )
    return FoundTeacher(model, facts, comparison.labels if writes_labels else ())


def assumed_teacher(config: Config) -> TeacherFacts | None:
    """For a plan without data or tokenizers. It takes four characters of the teacher's prompt for a token."""
    if not config.traits.has_teacher:
        return None
    extra_tokens = len(config.teacher.system or "") // 4
    if not config.teacher.name:
        return TeacherFacts(None, facts_of(shape_of(config.model), config.model), config.method, extra_tokens)
    facts = facts_of(teachers_shape(config.teacher.name), _as_model(config))
    return TeacherFacts(config.teacher.name, facts, None, extra_tokens)


def refuse_if_too_long(config: Config, teacher: TeacherFacts, workload: Workload) -> None:
    context = teacher.facts.context
    longest = workload.longest + teacher.extra_tokens
    if context and workload.examples and longest > context:
        what = f"For the teacher the longest row has about {longest:,} tokens, and it reads {context:,}."
        keys = ["data.max_length with data.overlong=drop"]
        if config.reads == "prompts":
            keys.insert(0, "rollout.max_tokens")
        fix = f"Lower {' or '.join(keys)}" + (", or shorten teacher.system." if config.teacher.system else ".")
        raise ConfigError(what, fix)


def _locate(config: Config, name: str) -> tuple[TeacherModel, TokenizerSetup, Method | None]:
    """And the method that a run's model must be loaded for."""
    try:
        files = locate_model(name)
    except UsageError as error:
        raise UsageError(error.what, error.fix.replace("model.name", "teacher.name"), error.evidence) from None
    setup = TokenizerSetup(files, _as_model(config))
    model = TeacherModel(files=files, vocabulary=setup.vocabulary, id=_id_of(files, setup))
    method: Method | None = "qlora" if config.miniature and config.method == "qlora" else None
    if (folder := files.adapter or files.folder).joinpath(DESCRIPTION).exists():
        saved, run = description_and_run(folder)
        model = model.replace(prompting=run.prompting() if run else saved.prompting, labels=saved.labels)
        if files.adapter:  # its base has yet to get the run's new tokens
            model = model.replace(vocabulary=saved.vocabulary.replace(folder=setup.vocabulary.folder))
        if files.adapter and run and run.plan().method != "lora":  # it answers as it does in every other verb
            method = run.plan().method
    return model, setup, method


def _as_model(config: Config) -> Model:
    return Model(trust_remote_code=config.model.trust_remote_code)


def _id_of(files: ModelFiles, setup: TokenizerSetup) -> str:
    """The tokenizer's identity covers a run's description, and with that its prompt and its labels."""
    return digest(files.weights_digest(), files.commit or files.digests(), setup.identity)


def _compare(config: Config, model: TeacherModel, setup: TokenizerSetup, student: TokenizerSetup) -> _Comparison:
    """It is cached, so that a warm plan loads no tokenizer."""
    system, options = config.teacher.system, config.data.template_options
    path = cache_folder("facts") / f"{digest('teacher', setup.key, student.key, system, options)}.json"
    if known := cached_record(path, _Comparison.model_validate):
        return known
    stop_ids = (model.vocabulary.stop_id, student.vocabulary.stop_id)
    teachers = TeacherEncoder(setup.tokenizer, student.tokenizer, stop_ids, model.prompting, system)
    students = AnswerEncoder(student.tokenizer)
    messages: list[Any] = [{"role": "user", "content": "Hello"}]
    asked = Conversation(messages, None, options)

    def for_student(label: Label) -> Label:
        (example,) = students.sequences(
            asked._replace(messages=[*messages, {"role": "assistant", "content": label.name}])
        )
        return label.replace(ids=tuple(example.last_answer()[1]))

    comparison = _Comparison(
        shares_vocabulary=share_vocabulary(student.tokenizer, setup.tokenizer),
        extra_tokens=len(teachers.prompt(Question(0, "", None, {}, turns=asked), "a row")) - len(students.ids(asked)),
        labels=tuple(map(for_student, model.labels)),
    )
    write_record(path, comparison.model_dump(mode="json"))
    return comparison
