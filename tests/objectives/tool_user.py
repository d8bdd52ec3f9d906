"""A tool, and a tiny model that has half learned to call it."""

import random
from pathlib import Path

import torch
import transformers
from filelock import FileLock

from finetune.common.files import atomic, cache_folder
from finetune.data.tokens.chat import CHATML
from tests.support import tiny, write_jsonl

CARGO = {"Paris": "gold", "Moon": "water", "sea": "wind"}
# As Qwen's, and shorter.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    + CHATML.replace(
        "message['content'] + '<|im_end|>\\n' }}",
        "message['content'] }}{% for call in message.tool_calls or [] %}"
        "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}{{ '<|im_end|>\\n' }}",
    ).replace("{% for message", "{% if tools %}{{ tools[0].function.description }}{% endif %}{% for message", 1)
)


def cargo(port: str) -> str:
    """What is there.

    Args:
        port: Where.
    """
    return CARGO[port]


def questions(count=12):
    ports = random.Random(0).choices(list(CARGO), k=count)
    return [{"question": f"{number} {port}", "answer": CARGO[port], "port": port} for number, port in enumerate(ports)]


def with_tools(**more):
    folder = cache_folder("test-models") / "tool-user"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic(folder) as partial:
                _write_tool_user(partial)
    keys = {
        "objective": "grpo",
        "model.name": str(folder),
        "data.path": str(folder / "questions.jsonl"),
        "reward.functions": "exact_match",
        "rollout.tools": f"{folder / 'tools.py'}:cargo",
        "rollout.samples": 4,
        "rollout.max_tokens": 128,
    }
    return keys | {key.replace("__", "."): value for key, value in more.items()}


def _write_tool_user(folder):
    """It calls the tool, and then names the right cargo or any other."""
    from transformers.utils import get_json_schema

    base = tiny(vocab_size=800)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = TEMPLATE
    texts = []
    for place, row in enumerate(questions()):
        call = {"type": "function", "function": {"name": "cargo", "arguments": {"port": row["port"]}}}
        for answer in (row["answer"], list(CARGO.values())[place % 3]):
            messages = [
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": row["answer"]},
                {"role": "assistant", "content": answer},
            ]
            texts.append(tokenizer.apply_chat_template(messages, tools=[get_json_schema(cargo)], tokenize=False))
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt", add_special_tokens=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(80):
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_jsonl(folder / "questions.jsonl", questions())
    source = Path(__file__).read_text()
    (folder / "tools.py").write_text(
        f"CARGO = {CARGO}\n\n\n" + source[source.index("def cargo") : source.index("def questions")]
    )
