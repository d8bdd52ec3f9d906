"""Where a teacher goes: alone on each device before step 1, or beside the student. It is quantized only to fit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from finetune.config.schema import Lora, Method
from finetune.plan.facts import TeacherFacts
from finetune.plan.hardware import GIB
from finetune.plan.kernels import attention_kernel, plain_head_rows, scan_kernels
from finetune.plan.memory import SLACK, download_bytes, fixed_overhead_gib
from finetune.plan.precision import BYTES, Precision, plan_precision
from finetune.plan.problem import Problem
from finetune.plan.sampling import sampling_room
from finetune.plan.schema import INFERENCE_KERNELS, Execution, Plan, TeacherPlan, in_order
from finetune.plan.sizes import FP32_BYTES, whole_weights_bytes
from finetune.plan.speed import SpeedModel, best_known_rates
from finetune.plan.targets import trainable_parameters
from finetune.plan.work import Pass, attended_values

ROWS_AT_ONCE = {"cpu": 64, "cuda": 512}
"""On each rank. They are stored as soon as they are done, so a kill loses no more than these."""
_PACK_TOKENS = 2048
_SHARE_OF_SPARE = 0.85
# An id and a probability.
_TARGET_BYTES = 8
# A written token is kept as text twice, and as an id.
_ANSWER_BYTES = 16


def with_teacher(problem: Problem, plan_student: Callable[[Problem], Plan]) -> Plan:
    teacher = problem.teacher
    assert teacher
    stays = problem.config.teacher.answers == "student"
    for method in _methods(teacher):
        placed = _place(problem, teacher, method)
        workload = problem.workload.replace(teacher_bytes=int(placed.memory_gib * GIB) if stays else 0)
        plan = plan_student(replace(problem, teacher=None, workload=workload))
        has_room = plan.fits if stays else placed.required_gib <= plan.memory.usable_gib
        if has_room:
            break
    host_gib = plan.memory.host_gib
    if problem.hardware.kind == "cpu":
        host_gib = max(host_gib, problem.local_ranks * placed.required_gib)
    memory = plan.memory.replace(disk_gib=plan.memory.disk_gib + placed.disk_gib, host_gib=host_gib)
    return plan.replace(teacher=placed, fits=plan.fits and has_room, memory=memory)


def _methods(teacher: TeacherFacts) -> list[Method]:
    """In the order of preference. `lora` stands for weights that are not quantized."""
    if teacher.facts.quantized_bits:
        return ["qlora" if teacher.facts.quantized_bits == 4 else "lora8bit"]
    return [teacher.method] if teacher.method else ["lora", "qlora"]


def _place(problem: Problem, teacher: TeacherFacts, method: Method) -> TeacherPlan:
    config, hardware, facts = problem.config, problem.hardware, teacher.facts
    answers = config.teacher.answers
    assert answers != "auto"
    precision = plan_precision(method, "single", hardware, facts, config.precision)
    value_bytes = BYTES[precision.compute]
    longest = problem.workload.longest + teacher.extra_tokens
    pack_tokens = _PACK_TOKENS if config.train.pack_tokens == "auto" else config.train.pack_tokens
    pack_tokens += max(teacher.extra_tokens, 0)  # a long prompt is computed once a pack, and leaves the rows their room
    head_rows = min(plain_head_rows(facts, hardware), 2048)

    weights = whole_weights_bytes(facts, precision)
    logits = head_rows * facts.vocabulary * (value_bytes + 2 * FP32_BYTES)
    overhead_gib = fixed_overhead_gib(hardware, problem.world_size)
    spare = 0.0
    if answers != "student":
        usable_gib = hardware.usable_gib / (1 if hardware.kind == "cuda" else problem.local_ranks)
        spare = _SHARE_OF_SPARE * ((usable_gib - overhead_gib) * GIB / (1 + SLACK) - weights - logits)
    pass_tokens = max(pack_tokens, longest)
    if answers == "teacher":
        room = sampling_room(facts, precision, spare, ROWS_AT_ONCE[hardware.kind], longest, pass_tokens)
    else:  # it only scores, and so keeps no cache
        room = sampling_room(facts, precision, 0, 1, 0, pass_tokens)
    size = weights + logits + room.size
    if answers == "student" and not teacher.name:  # the student's own frozen weights serve both
        size = trainable_parameters(config, facts, problem.workload.trained_tokens) * value_bytes

    execution = Execution(
        pack_tokens=pack_tokens,
        recompute=0,
        head_rows=head_rows,
        attention=attention_kernel(facts, hardware, precision),
        share_prefix=config.train.share_prefix and not facts.unpackable,
        kernels=in_order([*INFERENCE_KERNELS, *scan_kernels(facts, hardware, precision)]),
        cache_bytes=room.cache_bytes,
        dense_bytes=room.dense_bytes,
    )
    was_chosen = method == "qlora" and len(_methods(teacher)) > 1
    return TeacherPlan(
        name=teacher.name,
        answers=answers,
        shares_vocabulary=teacher.shares_vocabulary,
        facts=facts,
        precision=precision,
        execution=execution,
        why_quantized=f", since {precision.compute} does not fit" if was_chosen else "",
        memory_gib=size / GIB,
        required_gib=(1 + SLACK) * size / GIB + overhead_gib,
        download_gib=download_bytes(facts, precision) / GIB if teacher.name else 0,
        disk_gib=_stored_bytes(problem, teacher) / GIB,
        seconds=_seconds(problem, teacher, precision, execution),
    )


def _rows(problem: Problem) -> int:
    """How many examples the teacher reads. It reads each only once, unless the answers are the student's."""
    config, workload = problem.config, problem.workload
    steps = workload.steps(config)[1]
    if not (steps and workload.examples):
        return 0
    trained = steps * config.batch_size
    if config.teacher.answers == "student":
        return trained
    return min(trained, workload.examples) + min(workload.held_out, config.eval.max_examples or workload.held_out)


def _stored_bytes(problem: Problem, teacher: TeacherFacts) -> float:
    settings, workload = problem.config.teacher, problem.workload
    if settings.answers == "student":
        return 0
    token_bytes = _ANSWER_BYTES if settings.answers == "teacher" else 0
    if teacher.shares_vocabulary:
        token_bytes += _TARGET_BYTES * min(settings.top_k, teacher.facts.vocabulary)
    return _rows(problem) * workload.mean * workload.supervised_share * token_bytes


def _seconds(problem: Problem, teacher: TeacherFacts, precision: Precision, execution: Execution) -> float | None:
    config, workload = problem.config, problem.workload
    own = replace(problem, config=config.replace(method=precision.method, lora=Lora()), facts=teacher.facts)
    rates = best_known_rates(own, precision)
    rows = math.ceil(_rows(problem) / problem.world_size)
    if not (rates and rows):
        return None
    model = SpeedModel(own, precision, execution, rates)
    length = workload.mean / config.sequences
    answer = length * workload.supervised_share
    seconds = 0.0
    if config.teacher.answers == "teacher":
        seconds += model.answering_seconds(rows, 1, math.ceil(length - answer), math.ceil(answer))
    if teacher.shares_vocabulary:
        shared = max(teacher.extra_tokens, 0)
        row_tokens = length - answer + config.sequences * answer
        in_pack = max((execution.pack_tokens - shared) // row_tokens, 1)
        sequences = int(in_pack * config.sequences)
        attended = attended_values(teacher.facts, shared + length) - attended_values(teacher.facts, shared)
        one = Pass(shared + in_pack * row_tokens, sequences * answer, sequences * attended, sequences)
        seconds += rows / in_pack * model.inference_seconds(one)
    return seconds
