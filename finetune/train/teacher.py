"""A teacher on one rank: it writes answers, and scores given ones. Nothing here is a collective."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from finetune.common.errors import DataError, GuardError
from finetune.data.examples import Example, Samples, SoftTargets
from finetune.data.teaching import UNKNOWN, TeacherEncoder, Written
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.guards.audit import check_complete
from finetune.guards.proof import plain_words, prove_for_inference, prove_sampler
from finetune.inference.replies import Replies, decoded
from finetune.model.build import load_saved, release
from finetune.model.families.structure import load_config, outline
from finetune.model.log_probs import LogProbs
from finetune.model.masters import Snapshot
from finetune.model.network import Network
from finetune.model.sampling.generation import Request
from finetune.model.sampling.sampler import Sampler
from finetune.model.sampling.scores import LabelTree, scored_packs
from finetune.model.save import stop_ids_of
from finetune.model.weights import format1
from finetune.objectives.distill import TaughtRow
from finetune.train.context import Context

# The log-probability of a sampled token that the teacher lacks. No token that it has is much less likely.
_NEVER = -30.0


class Teacher:
    """Its weights are loaded when they are first needed, which is never if all of its work is stored."""

    def __init__(self, context: Context) -> None:
        assert context.job.teacher and context.plan.teacher
        self._context = context
        self._model = context.job.teacher
        self._plan = context.plan.teacher
        self._stack = ExitStack()
        self._own_weights: Snapshot | None = None

    def share_weights(self, student: Network) -> None:
        """The student, as it now stands, is the teacher. Only its trainable weights are copied."""
        self.network = student
        self._own_weights = Snapshot(student.trainable().values())

    def close(self) -> None:
        self._stack.close()

    def write(self, prompts: Sequence[Example]) -> list[Written]:
        """Greedily. A classifier gives its likeliest label, as it does in `finetune predict`."""
        requests = [Request(self._prompt(each), self._context.config.rollout.max_tokens) for each in prompts]
        if self._model.labels:
            classified = LabelTree(self._model.labels).classify(self._sampler, requests, self._heartbeat)
            names = [found.label.name for found in classified]
            return [Written(name, True, {"role": "assistant", "content": name}) for name in names]

        answers = []
        completions = self._sampler.sample(requests, self._heartbeat)
        for prompt, request, completion in zip(prompts, requests, completions, strict=True):
            question = prompt.question
            assert question
            message = None
            if completion.has_stopped and question.turns and not question.prefill:
                replies = self._replies if question.tools else self._replies.without_calls()
                message = replies.read(request.prompt, completion, question.tools).as_message()
            text = decoded(self._tokenizer, request.prompt, completion.text_ids)
            answers.append(Written(text, completion.has_stopped, message))
        return answers

    def soft_targets(self, examples: Sequence[Example]) -> list[SoftTargets]:
        """For examples that have their references."""
        top_k = min(self._context.config.teacher.top_k, self._plan.facts.vocabulary)
        alignments = [self._encoder.align(example) for example in examples]
        for example, alignment in zip(examples, alignments, strict=True):
            self._check_length(max((len(each.ids) for each in alignment.sequences), default=0), example.origin)
        rows = [Samples(tuple(alignment.sequences)) for alignment in alignments]
        targets = []
        for example, alignment, scored in zip(examples, alignments, self._score(rows, top_k), strict=True):
            ids, probs = np.zeros((0, top_k), np.int64), np.zeros((0, top_k), np.float32)
            if scored and scored.likeliest:
                ids = scored.likeliest.ids.cpu().numpy()
                probs = scored.likeliest.log_probs.exp().cpu().numpy()
            targets.append(self._encoder.soft_targets(example, alignment, ids, probs))
        return targets

    def judge(self, prompts: Sequence[Example], samples: Sequence[Sequence[list[int]]]) -> list[TaughtRow]:
        """Each prompt's samples as a row, with the teacher's log-probability of each of their tokens."""
        rows = []
        for prompt, group in zip(prompts, samples, strict=True):
            given = self._prompt(prompt)
            rows.append(Samples(tuple(self._encoder.continued(given, np.array(sample)) for sample in group)))
        taught = []
        for prompt, group, scored in zip(prompts, samples, self._score(rows, top_k=1), strict=True):
            assert scored and scored.likeliest
            is_unknown = self._encoder.to_teacher(np.concatenate(group)) == UNKNOWN
            log_probs = np.where(is_unknown, _NEVER, scored.tokens.cpu().numpy())
            likeliest = self._encoder.to_student(scored.likeliest.ids[:, 0].cpu().numpy())
            taught.append(TaughtRow(Samples.of(prompt, group).sequences, likeliest, log_probs))
        return taught

    @cached_property
    def network(self) -> Network:
        context, plan, files = self._context, self._plan, self._model.files
        device, trusted = context.group.device, context.config.model.trust_remote_code
        with _readable_adapter(files.adapter, files.folder, trusted) as adapter:
            model, keys = load_saved(
                files.folder, adapter, self._model.vocabulary, plan.facts, plan.precision, device, trusted
            )
        self._stack.callback(release, model)
        context.enforce(check_complete(keys.missing))
        network = Network(model.requires_grad_(False), plan.facts, plan.execution, device)
        network.temperature = context.config.rollout.temperature
        prove_for_inference(network, plain_words(self._tokenizer), plan.precision.compute)
        return network

    @cached_property
    def _sampler(self) -> Sampler:
        """It stays ready, so that its weights are prepared once and a long prompt stays in its cache."""
        sampler = Sampler(self.network, stop_ids_of(self.network.base, self._model.vocabulary))
        self._context.enforce(prove_sampler(sampler, plain_words(self._tokenizer), self._plan.precision.compute))
        self._stack.enter_context(sampler.ready())
        return sampler

    def _score(self, rows: Sequence[Samples], top_k: int) -> list[LogProbs[Samples] | None]:
        """In the rows' order. None for a row without sequences."""
        to_score = [row for row in rows if row.sequences]
        scored: dict[Samples, LogProbs[Samples]] = {}
        with self._scoring(top_k) as network:
            for log_probs in scored_packs(network, to_score) if to_score else ():
                if not torch.isfinite(log_probs.total):
                    what = f"The teacher's probabilities are not finite in {self._plan.precision.compute}."
                    raise GuardError(what, "Set precision=bf16 or fp32, or choose another teacher.")
                scored |= {each.rows[0]: each for each in log_probs.split()}
                self._heartbeat()
        return [scored.get(row) for row in rows]

    @contextmanager
    def _scoring(self, top_k: int) -> Iterator[Network]:
        network = self.network
        execution, own_top_k, was_training = network.execution, network.top_k, network.training
        weights: AbstractContextManager[None] = self._own_weights.in_place() if self._own_weights else nullcontext()
        network.top_k = top_k
        network.execution = execution.replace(pack_tokens=self._plan.execution.pack_tokens)  # with room for its prompt
        with weights:
            yield network.eval()
        network.top_k = own_top_k
        network.execution = execution
        network.train(was_training)

    def _prompt(self, example: Example) -> list[int]:
        assert example.question
        ids = self._encoder.prompt(example.question, example.origin)
        self._check_length(len(ids) + 1, example.origin)
        return ids

    def _check_length(self, tokens: int, origin: str) -> None:
        context = self._plan.facts.context
        if context and tokens > context:
            what = f"For the teacher, {origin} has {tokens:,} tokens, and it reads {context:,}."
            raise DataError(what, "Lower data.max_length and add data.overlong=drop, or shorten teacher.system.")

    def _heartbeat(self, *_: object) -> None:
        self._context.heartbeat()

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._model.vocabulary.folder, self._context.config.model.trust_remote_code)

    @cached_property
    def _encoder(self) -> TeacherEncoder:
        context = self._context
        stop_ids = (self._model.vocabulary.stop_id, context.job.vocabulary.stop_id)
        return TeacherEncoder(
            self._tokenizer,
            context.tokenizer,
            stop_ids,
            self._model.prompting,
            context.config.teacher.system,
            context.config.data.control_tokens,
        )

    @cached_property
    def _replies(self) -> Replies:
        return Replies(self._tokenizer, self._model.prompting)


@contextmanager
def _readable_adapter(adapter: Path | None, base: Path, trusted: bool) -> Iterator[Path | None]:
    """One of release 0.1 may need a mended copy."""
    if adapter is None or not format1.needs_mending(adapter, load_config(base, trusted)):
        yield adapter
        return
    with TemporaryDirectory(prefix="finetune-adapter-") as scratch:
        format1.write_mended(adapter, outline(load_config(base, trusted), trusted), Path(scratch))
        yield Path(scratch)
