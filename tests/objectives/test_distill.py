"""Distillation: its formulas on plain transformers, its equalities, the teacher's stored work, and whole runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import finetune
from finetune.bench.trl_objectives import distillation_trainer
from finetune.common.files import cache_folder
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.model.kernels import head
from finetune.run import sample_log
from finetune.train import taught_rows
from finetune.train.stages import get_ready
from finetune.train.teacher import Teacher
from tests.reference import assert_same_gradients, gradients, plain_twin
from tests.run.running import stop_after, train
from tests.support import (
    SYSTEM,
    assert_same_curve,
    context_for,
    distill,
    job_for,
    pairs,
    settings,
    steps_of,
    tickets,
    tickets_csv,
    tiny,
    write_csv,
    write_jsonl,
)

LEAD = "<think>\n\n</think>\n\n"
STUDENT = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
# As Qwen3's, it opens the last answer with an empty thought, and so splits a conversation. It has its own stop token.
TEACHER = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '\\n' }}"
    "{% if m.role == 'assistant' and loop.last %}{{ " + repr(LEAD) + " }}{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '\\n' }}{% endif %}"
)


def chat_model(name, template, kind="llama", added=(), **shape):
    shutil.copytree(tiny(kind, **shape), name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(name)
    return str(Path(name).absolute())


def other_vocabulary(name="foreign"):
    """A teacher whose tokenizer has the same size, and lacks the last merge."""
    shutil.copytree(tiny("qwen2"), name)
    stored = json.loads(Path(name, "tokenizer.json").read_text())
    token = "".join(stored["model"]["merges"].pop())
    stored["model"]["vocab"]["zzqq"] = stored["model"]["vocab"].pop(token)
    Path(name, "tokenizer.json").write_text(json.dumps(stored))
    return name


def conversations():
    rows = pairs(6)
    turns = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["response"]}] for row in rows
    ]
    return [turns[0], turns[1] + turns[2], turns[3], [{"role": "system", "content": "Be brief."}, *turns[4]], turns[5]]


def ready(**keys):
    keys = settings(**distill(train__max_grad_norm=0, **keys))
    context = context_for(job_for(keys).replace(mode="check"))
    return context, get_ready(context)


def answer_log_probs(model, tokenizer, before, answer, lead=""):
    """[answer tokens, vocabulary], after the prompt that stock transformers makes."""
    prompt = tokenizer.apply_chat_template(before, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(prompt + lead, add_special_tokens=False)
    return model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1].log_softmax(-1)


def bucketed_kl(teacher, student, top_k, stops=None):
    """Of one token. `stops` swaps the teacher's stop token for the student's."""
    probs, ids = teacher.exp().topk(min(top_k, len(teacher)))
    known = [(stops or {}).get(token, token) for token in ids.tolist()]
    listed = [(prob, token) for prob, token in zip(probs, known, strict=True) if token < len(student)]
    is_listed = torch.zeros(len(student), dtype=torch.bool)
    is_listed[[token for _, token in listed]] = True
    divergence = sum(prob * (prob.log() - student[token]) for prob, token in listed)
    rest = 1 - sum(prob for prob, _ in listed)
    return divergence + (rest * (rest.log() - student[~is_listed].logsumexp(0)) if rest > 1e-5 else 0)


@pytest.mark.parametrize(("method", "top_k"), [("lora", 32), ("full", 3)])
def test_each_model_reads_its_own_template_and_the_loss_is_the_formula(method, top_k):
    student = chat_model("student", STUDENT)
    teacher = chat_model("teacher", TEACHER, "gemma2", added=["<|end|>"], vocab_size=800)  # its head is padded
    path = write_jsonl("rows.jsonl", [{"messages": each} for each in conversations()])
    keys = {"model__name": student, "teacher__name": teacher, "teacher__system": SYSTEM, "teacher__top_k": top_k}
    context, source = ready(data__path=path, method=method, **keys)
    result, found = gradients(context, source.engine, list(context.examples))

    model, parameters = plain_twin(context, source.engine)
    big = transformers.AutoModelForCausalLM.from_pretrained(teacher, attn_implementation="eager")
    own, theirs = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (student, teacher))
    stop, teachers_stop = own.eos_token_id, theirs.convert_tokens_to_ids("<|end|>")
    losses, agreed = [], []
    for messages in conversations():
        for place in (place for place, turn in enumerate(messages) if turn["role"] == "assistant"):
            before, answer = messages[:place], own.encode(messages[place]["content"], add_special_tokens=False)
            systems = [SYSTEM, *(turn["content"] for turn in before if turn["role"] == "system")]
            prompted = [
                {"role": "system", "content": "\n\n".join(systems)},
                *(t for t in before if t["role"] != "system"),
            ]
            with torch.no_grad():
                taught = answer_log_probs(big, theirs, prompted, [*answer, teachers_stop], LEAD)
            learned = answer_log_probs(model, own, before, [*answer, stop])
            swap = {teachers_stop: stop, stop: teachers_stop}
            losses += [bucketed_kl(*token, top_k, swap) for token in zip(taught, learned, strict=True)]
            agreed += (taught[:, : len(own)].argmax(-1) == learned.argmax(-1)).tolist()
    loss = sum(losses) / len(losses)
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), rel=1e-4)
    assert result.metrics["agreement"] == pytest.approx(np.mean(agreed))
    assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()})

    network = source.engine.network
    execution = network.execution
    for change in (
        {"share_prefix": False},
        {"pack_tokens": 1},
        {"attention": "model"},
        {"kernels": ()},
        {"head_rows": 3},
    ):
        network.configure(execution.replace(**change))
        other, other_gradients = gradients(context, source.engine, list(context.examples))
        assert (other.loss, other.metrics) == (pytest.approx(result.loss, rel=1e-4), pytest.approx(result.metrics))
        assert_same_gradients(other_gradients, found)


@pytest.mark.slow
def test_over_the_whole_vocabulary_the_loss_is_trls_forward_divergence():
    context, source = ready(teacher__top_k=10**6)
    examples = list(context.examples)
    result, found = gradients(context, source.engine, examples)
    model, parameters = plain_twin(context, source.engine)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen2"))
    options = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": "none", "beta": 0.0}
    tokenizer = load_tokenizer(context.job.vocabulary.folder)
    trainer = distillation_trainer(
        context.config, model, teacher, tokenizer, examples, options | {"gradient_checkpointing": False}
    )
    loss = 0
    for example in examples:
        prompt, answer = (torch.tensor([ids]) for ids in example.last_answer())
        inputs = {"prompt_ids": prompt, "completion_ids": answer}
        inputs |= {"prompt_mask": torch.ones_like(prompt), "completion_mask": torch.ones_like(answer)}
        loss += trainer.compute_loss(model, inputs) * answer.numel() / sum(each.supervised_tokens for each in examples)
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()}, rel=2e-4)


@pytest.mark.parametrize("teacher", ["another model", "itself with a prompt"])
def test_on_the_students_samples_the_loss_is_the_formula(teacher):
    student = chat_model("student", STUDENT)
    is_itself = teacher == "itself with a prompt"
    name = None if is_itself else chat_model("teacher", STUDENT.replace("[", "("), "qwen2")
    keys = {"teacher__answers": "student", "rollout__samples": 2, "rollout__max_tokens": 7}
    context, source = ready(model__name=student, teacher__name=name, teacher__system=SYSTEM, **keys)
    prompts, engine = source.order.step(1), source.engine
    source.train(1, prompts, 1e-2)  # so that the student has left its start
    rows = source.sample(prompts, 2, 2)
    model, parameters = plain_twin(context, engine)
    found = {}
    engine.optimizer.register_step_pre_hook(lambda *_: found.update({n: m.grad.clone() for n, m in engine.masters()}))
    result, _ = source.train(2, prompts, 0.0)

    big = transformers.AutoModelForCausalLM.from_pretrained(name or student)
    own, theirs = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (student, name or student))
    taught, learned = [], []
    for prompt, row in zip(prompts, rows, strict=True):
        asked = [{"role": "user", "content": prompt.question.text}]
        for sequence in row.sequences:
            sample = sequence.last_answer()[1]
            places = range(len(sample))
            prompted = [{"role": "system", "content": SYSTEM}, *asked]
            taught.append(answer_log_probs(big, theirs, prompted, sample)[places, sample].detach())
            learned.append(answer_log_probs(model, own, asked, sample)[places, sample])
    advantages = torch.cat(taught) - torch.cat(learned).detach()
    loss = -(advantages * torch.cat(learned)).mean()
    loss.backward()
    assert (result.loss, result.metrics["divergence"]) == pytest.approx(
        (loss.item(), -advantages.mean().item()), rel=1e-4
    )
    assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()})


@given(st.integers(0, 10**6), st.integers(1, 9), st.sampled_from([1.0, 40.0]), st.sampled_from([None, 30.0]))
def test_the_heads_gradient_is_autograds_even_where_the_model_is_sure(seed, top_k, sharpness, cap):
    generator = torch.Generator().manual_seed(seed)
    logits = (sharpness * torch.randn(4, 9, generator=generator)).clamp(-30, 30).requires_grad_()
    probs, ids = torch.randn(4, 9, generator=generator).softmax(-1).topk(top_k)
    if top_k > 1:  # an unused place
        probs[0, -1], ids[0, -1] = 0, ids[0, 0]
    transform = head.LogitTransform(cap=cap)
    expected, total = head.plain_soft(transform(logits), (ids, probs))
    total.backward()
    overwritten = logits.detach().clone()
    found = head.soft_softmax(overwritten, (ids, probs), transform, differentiate=True)
    assert torch.allclose(found[:, 0], expected, rtol=1e-4, atol=1e-4)
    assert torch.allclose(overwritten, -logits.grad, atol=1e-4)


def test_a_long_prompt_is_computed_once_a_pack_and_no_export_carries_it(inline, monkeypatch):
    from finetune.model.network import Network

    secret, packs = "Zebra rules. " * 30, []
    log_probs = Network.log_probs
    monkeypatch.setattr(Network, "log_probs", lambda self, pack: packs.append(pack) or log_probs(self, pack))
    run = train(**distill(teacher__name=None, teacher__system=secret, method="qlora"))
    length = len(load_tokenizer(run.model_path).encode(secret))
    (prompted,) = [pack for pack in packs if len(pack.ids) > length and pack.segments[0].length > length]
    assert len(prompted.rows) == 11 and len(prompted.ids) < length + 11 * 80
    finetune.export(run, format="adapter", to="adapter")
    assert not any(
        b"Zebra" in file.read_bytes() for folder in (run.model_path, Path("adapter")) for file in folder.iterdir()
    )


def greedy(folder, prompt, tokens):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), load_tokenizer(Path(folder))
    asked = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(ids, max_new_tokens=tokens, do_sample=False)[0, ids.shape[1] :])


@pytest.mark.fires("teacher")
def test_an_unfinished_answer_is_not_learned_as_if_it_had_ended():
    teacher = chat_model("teacher", STUDENT, "qwen2")
    path = write_csv("questions.csv", [{"Text": row["prompt"]} for row in pairs(5)])
    context, _ = ready(data__path=path, teacher__name=teacher, rollout__max_tokens=5, guards__skip="")
    lines = [json.loads(line) for line in (context.folder.path / "teacher/answers.jsonl").read_text().splitlines()]
    assert context.config.teacher.answers == "teacher" and len(lines) == 5
    for row, line, example in zip(pairs(5), lines, context.examples, strict=True):
        written = greedy(teacher, row["prompt"], 5)
        assert line["cut_off"] and line["messages"][-1] == {"role": "assistant", "content": written, "weight": 0}
        assert context.tokenizer.decode(example.last_answer()[1]) == written.removesuffix("\ufffd")


def test_the_teachers_work_survives_a_kill_and_serves_a_sweep_and_a_resumed_run(inline, monkeypatch):
    written, write = [], Teacher.write

    def killed_at_the_second(self, prompts):
        written.append(len(prompts))
        if written == [4, 4]:
            raise OSError("killed")
        return write(self, prompts)

    monkeypatch.setenv("FINETUNE_CACHE", str(Path("cache").absolute()))
    monkeypatch.setitem(taught_rows.ROWS_AT_ONCE, "cpu", 4)
    monkeypatch.setattr(Teacher, "write", killed_at_the_second)
    job = distill(teacher__answers="teacher", rollout__max_tokens=6)
    with pytest.raises(finetune.FinetuneError, match="while running the teacher"):
        train(**job)
    stop_after(2, **job)
    assert written == [4, 4, 4, 3]

    monkeypatch.setattr(Teacher, "network", property(lambda _: pytest.fail("the teacher was loaded")))
    whole = train(**job, output="whole")
    train(**job, output="other", train__lr=1e-4, train__seed=1, lora__r=4)
    shutil.rmtree(cache_folder("teacher"))
    assert_same_curve(steps_of(train(**job).metrics), steps_of(whole.metrics))


def test_a_damaged_part_is_made_again():
    keys = {"teacher__top_k": 5, "train__max_steps": 1}
    context, source = ready(**keys)
    expected = gradients(context, source.engine, list(context.examples))[0].loss
    (part,) = (context.folder.path / "teacher/targets").iterdir()
    part.write_bytes(part.read_bytes()[:-8] + bytes(8))  # the cache's is the same file
    context, source = ready(**keys)
    assert gradients(context, source.engine, list(context.examples))[0].loss == expected


def test_a_tuned_classifier_teaches_its_labels_from_unlabelled_rows(inline):
    steps = {"method": "full", "train__max_steps": 60, "train__batch_size": 8, "train__lr": 3e-3}
    train(output="first", data__path=tickets_csv(), data__system="Sort it.", **steps)
    teacher = train(output="teacher", model__name="first", data__path=tickets_csv(), method="qlora")  # an adapter
    assert teacher.verdict.score == 1
    path = write_csv("questions.csv", [{"text": row["text"]} for row in tickets(seed=1)])
    steps |= {"model__name": tiny("qwen2"), "data__eval_fraction": 0.3}
    run = train(**distill(teacher__name="teacher"), data__path=path, **steps)
    verdict = run.verdict
    assert (verdict.metric, verdict.status) == ("accuracy", "learned") and verdict.score > 0.9
    assert verdict.divergence < verdict.base_divergence / 3 and verdict.agreement > verdict.base_agreement + 0.5
    assert "agrees with the teacher" in (run.path / "report.html").read_text()

    unseen = tickets(12, seed=2)
    finetune.predict(run, data=[{"text": row["text"]} for row in unseen], to="out.jsonl", quiet=True)
    assert [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()] == [
        row["category"] for row in unseen
    ]
    assert finetune.eval(run).label_accuracy == verdict.score and finetune.eval(run, data=unseen).label_accuracy == 1
    assert finetune.data(data="run/teacher/answers.jsonl", overrides={"model.name": str(tiny())}).examples > 100
    assert "Sort it." not in (run.model_path / "chat_template.jinja").read_text()
    assert finetune.train(run.path / "config.yaml", overrides={"output": "run"}, quiet=True).summary == run.summary

    # Under another vocabulary, the same text is learned as supervised tuning learns it.
    foreign = {
        "model__name": other_vocabulary(),
        "data__eval_fraction": 0,
        "train__max_steps": 15,
        "train__batch_size": 8,
    }
    taught = train(**distill(teacher__name=teacher.path), data__path=path, output="taught", **foreign)
    supervised = train(data__path="taught/teacher/answers.jsonl", output="supervised", **foreign)
    assert "supervised loss" in str(taught.plan)
    assert_same_curve(steps_of(taught.metrics), steps_of(supervised.metrics))


def test_on_its_own_samples_a_run_nears_its_teacher_and_resumes_with_the_same_ones(inline):
    job = distill(teacher__answers="student", rollout__max_tokens=6, train__max_steps=12, train__lr=1e-2)
    job |= {"data.eval_fraction": 0.3, "eval.samples": 1}
    whole = train(**job | {"guards.skip": ""}, output="whole")
    assert whole.verdict.metric == "divergence" and whole.verdict.divergence < 0.9 * whole.verdict.base_divergence
    stop_after(3, **job)
    assert_same_curve(steps_of(train(**job).metrics), steps_of(whole.metrics))
    assert list(sample_log.read(whole.path)) == list(sample_log.read(Path("run"))) != []
    with pytest.raises(finetune.UsageError, match="data.path"):
        finetune.eval(whole)


@pytest.mark.parametrize(
    ("name", "content", "answers"),
    [
        ("rows.csv", "question,answer\nWhy?,So.\n", "data"),
        ("rows.csv", "text,category\nWhy?,a\nHow?,b\n", "data"),
        ("rows.csv", "question,answer\nWhy?,\n", "teacher"),
        ("rows.csv", "id;Question\n1;Why?\n", "teacher"),
        ("rows.txt", "Why?\nHow?\n", "teacher"),
        ("rows.jsonl", '{"messages": [{"role": "user", "content": "Why?"}]}\n', "teacher"),
    ],
)
def test_auto_takes_the_rows_answers_if_they_have_any(name, content, answers):
    Path(name).write_text(content)
    job = job_for(settings(**distill(data__path=name)))
    assert (job.config.teacher.answers, job.is_chat) == (answers, True)


def test_the_plan_quantizes_a_teacher_only_to_fit_and_refuses_what_cannot_work():
    def plan(**keys):
        return finetune.plan("qwen3_4b_distill_24gb", overrides={k.replace("__", "."): v for k, v in keys.items()})

    assert plan().fits and plan().teacher.precision.method == "qlora"
    assert plan(hardware="1xh100").teacher.precision.method == "lora"
    assert not plan(hardware="1x3080", method="qlora").fits
    both = plan(teacher__answers="student", hardware="1xh100")
    assert both.fits and both.workload.teacher_bytes > 16 * 2**30
    crowded = plan(teacher__answers="student")
    assert not crowded.fits and crowded.alternatives[0].startswith("teacher.answers=teacher")

    refusals = [
        ({"teacher__name": None}, "needs a teacher"),
        ({"objective": "sft"}, "does not go with objective=sft"),
        ({"rollout__kl": 0.1}, "rollout.kl does not go"),
        ({"teacher__answers": "student", "strategy": "zero3"}, "ZeRO-3"),
        ({"teacher__system": "word " * 600}, "For the teacher the longest row"),
        ({"teacher__name": other_vocabulary()}, "(?s)another vocabulary.*teacher.answers=teacher"),
        ({"teacher__name": "foreign", "teacher__answers": "student"}, "another vocabulary"),
        ({"teacher__name": "./nowhere"}, "Point teacher.name"),
    ]
    for keys, said in refusals:
        with pytest.raises(finetune.UsageError, match=said):
            job_for(settings(**distill(**keys)))
