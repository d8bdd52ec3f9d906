"""A job with images as trl's users give it: conversations and image files, for the model's stock processor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from datasets import Dataset, Image, List
from transformers import AutoProcessor

from finetune.data.examples import Examples
from finetune.data.rows.images import IMAGE, MARKER, as_blocks
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.data.tokens.vision import image_paths
from finetune.messages.job import Job
from finetune.model.save import write_processors


def processor_of(job: Job) -> Any:
    """At the job's image size."""
    folder = job.output / "processor"
    folder.mkdir(exist_ok=True)
    trusted = job.config.model.trust_remote_code
    write_processors(job.files.folder, folder, load_tokenizer(job.vocabulary.folder, trusted), job.prompting, trusted)
    return AutoProcessor.from_pretrained(folder)


def dataset_of(examples: Examples, positions: Sequence[int]) -> Dataset:
    """Each example's last answer is the completion."""

    def turn(role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": as_blocks(text.replace(MARKER, IMAGE))}

    rows = []
    for example in examples.select(examples.rows[list(positions)]).with_references():
        assert example.reference
        asked = example.reference.prompt
        messages = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        rows.append(
            {
                "prompt": [turn(message["role"], message["content"]) for message in messages],
                "completion": [turn("assistant", example.reference.answer or "")],
                "images": image_paths(example.media),
            }
        )
    return Dataset.from_list(rows).cast_column("images", List(Image(mode="RGB")))
