"""trl's trainer for each objective but SFT, on examples that we have tokenized."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset

from finetune.config.schema import Config
from finetune.data.examples import Example
from finetune.data.tokens.chat import ChatFormat
from finetune.data.tokens.prompting import Prompting, with_preamble
from finetune.data.tokens.replies import Reply
from finetune.objectives.kto import balancing_weight
from finetune.scoring.functions import Answer
from finetune.scoring.tools import Toolbox

# trl's trainer for each preference objective, on examples that we have tokenized.


def preference_trainer(
    config: Config, model: Any, tokenizer: Any, examples: Sequence[Example], options: dict[str, Any], **more: Any
) -> Any:
    """`options` are for its config. Its `tokens_seen` grows by the examples' own tokens in each training pass."""
    import trl
    from trl.experimental import cpo, orpo

    settings = config.preference
    weight = settings.undesirable_weight
    if weight == "auto":
        weight = balancing_weight(sum(bool(each.label) for each in examples) / len(examples))
    simpo = {"loss_type": "simpo", "cpo_alpha": settings.sft_weight, "simpo_gamma": settings.margin}
    trainers: dict[str, tuple[Any, Any, dict[str, Any]]] = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig, {}),
        "kto": (trl.KTOTrainer, trl.KTOConfig, {"undesirable_weight": weight}),
        "simpo": (cpo.CPOTrainer, cpo.CPOConfig, simpo),
        "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, {}),
    }
    trainer_class, config_class, own = trainers[config.objective]
    arguments = config_class(beta=config.beta, **own, **options)

    class Trainer(trainer_class):  # type: ignore[misc, valid-type]
        tokens_seen = 0

        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:  # of DPO and KTO
            return dataset

        def tokenize_row(self, feature: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:  # of CPO and ORPO
            prompt, row = feature["prompt_ids"], dict[str, Any]()
            for side in ("chosen", "rejected"):
                ids = prompt + feature[f"{side}_ids"]
                row |= {f"{side}_input_ids": ids, f"{side}_attention_mask": [1] * len(ids)}
                row[f"{side}_labels"] = [-100] * len(prompt) + feature[f"{side}_ids"]
            return row | {"prompt_input_ids": prompt, "prompt_attention_mask": [1] * len(prompt)}

        def training_step(self, model: Any, inputs: dict[str, Any], *more: Any, **named: Any) -> Any:
            masks = ("attention_mask", "chosen_attention_mask", "rejected_attention_mask")
            self.tokens_seen += sum(int(inputs[name].sum()) for name in masks if name in inputs)
            return super().training_step(model, inputs, *more, **named)

    rows = _rows(examples, arguments.per_device_train_batch_size)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return Trainer(
        model=model, args=arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **more
    )


def _rows(examples: Sequence[Example], micro_batch: int) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for place, example in enumerate(examples):
        start = int(example.supervised.argmax())
        row = {"prompt_ids": example.ids[:start].tolist(), "length": len(example.ids)}
        if example.rejected:
            answers = {
                "chosen_ids": example.ids[start:].tolist(),
                "rejected_ids": example.rejected.ids[start:].tolist(),
            }
            rows.append(row | answers | dict.fromkeys(("prompt", "chosen", "rejected"), ""))
        else:  # as trl does, each takes the answer before it in its micro-batch
            before = examples[place - 1 if place % micro_batch else min(place + micro_batch, len(examples)) - 1]
            answers = {"completion_ids": example.last_answer()[1], "KL_completion_ids": before.last_answer()[1]}
            rows.append(row | answers | {"label": example.label})
    return rows


# trl's GRPO trainer, on prompts that we have tokenized.


def grpo_trainer(
    config: Config,
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Example],
    options: dict[str, Any],
    reward: Callable[[list[Answer]], list[float | None]],
) -> Any:
    """`options` are for its config. Its `tokens_seen` grows by the tokens of each sample and its prompt."""
    import trl

    rollout = config.rollout
    arguments = trl.GRPOConfig(
        num_generations=rollout.samples,
        max_completion_length=rollout.max_tokens,
        temperature=rollout.temperature,
        beta=rollout.kl,
        max_tool_calling_iterations=rollout.max_turns - 1,
        shuffle_dataset=False,
        disable_dropout=True,
        **options,
    )

    class Trainer(trl.GRPOTrainer):  # type: ignore[misc]
        tokens_seen = 0

        def _tokenize_prompts(self, texts: list[str], *more: Any, **named: Any) -> Any:
            if rollout.tools:  # it needs the turns, to go on from them
                return super()._tokenize_prompts(texts, *more, **named)
            _, *rest = super()._tokenize_prompts(texts, *more, **named)
            return [prompts[int(text)].ids[:-1].tolist() for text in texts], *rest

    def score(completions: list[Any], completion_ids: list[list[int]], place: list[int], **_: Any) -> Any:
        answers = []
        for index, completion, ids in zip(place, completions, completion_ids, strict=True):
            prompt = prompts[index]
            assert prompt.question
            trainer.tokens_seen += len(prompt.ids) - 1 + len(ids)
            messages = completion if rollout.tools else None
            text = messages[-1].get("content", "") if messages else completion
            answers.append(Answer(prompt.question, prompt.origin, Reply(text, text=text), ids, messages))
        return reward(answers)

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows: list[dict[str, Any]] = [{"prompt": str(place), "place": place} for place in range(len(prompts))]
    tools = None
    if rollout.tools:
        tools = list(Toolbox(config).functions.values())
        _teach_to_read_calls(tokenizer)
        for row, prompt in zip(rows, prompts, strict=True):
            assert prompt.question and prompt.question.turns
            row["prompt"] = prompt.question.turns[0]
    data = Dataset.from_list(rows)
    trainer = Trainer(model, score, arguments, train_dataset=data, processing_class=tokenizer, tools=tools)
    return trainer


def _teach_to_read_calls(tokenizer: Any) -> None:
    """trl refuses a template that it does not know. The calls that we write into the turns look like Qwen's."""
    from trl.chat_template_utils import add_response_schema, qwen3_template

    if not ChatFormat(tokenizer).takes_tools:
        tokenizer.chat_template = with_preamble(tokenizer, Prompting(has_tools=True))
    if getattr(tokenizer, "response_template", None):
        return
    try:
        add_response_schema(tokenizer)
    except ValueError:
        if "<tool_call>" not in tokenizer.chat_template:
            raise
        tokenizer.response_template = qwen3_template


# trl's distillation on the student's samples. At each token it takes the whole vocabulary, and we the sampled one.


def distillation_trainer(
    config: Config, model: Any, teacher: Any, tokenizer: Any, prompts: Sequence[Example], options: dict[str, Any]
) -> Any:
    """`options` are for its config. Its `tokens_seen` grows by the tokens of each sample and its prompt."""
    import trl

    rollout = config.rollout
    arguments = trl.DistillationConfig(
        max_completion_length=rollout.max_tokens,
        temperature=rollout.temperature,
        shuffle_dataset=False,
        disable_dropout=True,
        **options,
    )

    class Trainer(trl.DistillationTrainer):  # type: ignore[misc]
        tokens_seen = 0

        def _tokenize_prompts(self, texts: list[str]) -> Any:
            _, *rest = super()._tokenize_prompts(texts)
            return [prompts[int(text)].ids[:-1].tolist() for text in texts], *rest

        def compute_loss(self, model: Any, inputs: dict[str, Any], *more: Any, **named: Any) -> Any:
            self.tokens_seen += int(inputs["prompt_mask"].sum() + inputs["completion_mask"].sum())
            return super().compute_loss(model, inputs, *more, **named)

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [{"prompt": str(place)} for place in range(len(prompts)) for _ in range(config.sequences)]
    return Trainer(model, teacher, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
