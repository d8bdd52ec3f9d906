"""The guards by name, and the one format in which they report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from finetune.common.errors import FinetuneError, explain

# name: (when it runs, what it catches). docs/guards.md is generated from this table.
GUARDS: dict[str, tuple[str, str]] = {
    "answers_cut": ("data", "a row longer than `data.max_length`; under `data.overlong`, warns if a quarter is lost"),
    "left_out": ("data", "over 5% of the rows or of the answers' text being left out, where no key asks for that"),
    "misread": ("data", "stray quotes that join rows, or a table without a header that would be read as plain text"),
    "unused_columns": ("data", "a column that the answers depend on, and that the prompt lacks"),
    "template": ("data", "names, turns or tools that the chat template would leave out"),
    "foreign_template": ("data", "rows that are written in another model's chat template"),
    "unread_fields": ("data", "text in an unknown field of a turn or a content block, which would be left out"),
    "lost_characters": ("data", "characters that the tokenizer deletes, or turns into its unknown token"),
    "objective": ("data", "pairs, or answers that are labelled as bad, under `objective=sft`"),
    "labels": ("data", "labels that differ only in letter case or spaces; warns of held-out ones that are not trained"),
    "one_sided": ("data", "warns when the longer answer is nearly always chosen, or every label is the same"),
    "control_tokens": ("data", "warns of control-token text, such as `</s>`, inside a cell; it stays text"),
    "duplicates": ("data", "warns when over a tenth of the examples repeat another"),
    "overlap": ("data", "warns of evaluation prompts that are also in the training data"),
    "text_on_chat_model": ("data", "warns that a text column trains an instruct model without its chat template"),
    "learning_rate": (
        "preflight",
        "a rate above 1e-2; warns above 1e-3 for `full`, and of a weight decay of over 1% a step",
    ),
    "adapter": ("preflight", "another tool's adapter with an option or a tensor that would be left out"),
    "context_length": ("preflight", "`data.max_length` beyond the model's context"),
    "fits": ("preflight", "a plan that needs more device memory than there is"),
    "host_memory": ("preflight", "a plan that needs more RAM than the machine or its container has"),
    "disk": ("preflight", "too little room for the download, the checkpoints and the saved model"),
    "shared_memory": ("preflight", "a `/dev/shm` too small for several GPUs, as Docker's default is"),
    "versions": ("preflight", "a library outside the supported range"),
    "agreement": ("rehearsal", "nodes whose plan, data or library versions differ"),
    "all_reduce": ("rehearsal", "a collective that hangs or adds wrongly; retried once without peer-to-peer"),
    "missing_weights": ("rehearsal", "weights that the checkpoint lacks and transformers would fill at random"),
    "dtypes": ("rehearsal", "a parameter, buffer or block input whose dtype is not the plan's"),
    "trainable": ("rehearsal", "adapted layers, or a number of trainable values, other than the plan's"),
    "untrained_tokens": ("rehearsal", "tokens in the data whose embeddings are untrained and frozen"),
    "fast_paths": ("rehearsal", "a kernel whose outputs or gradients are not the model's own; it is switched off"),
    "gradients": ("rehearsal", "a non-finite loss, or a trainable tensor with no gradient, in the heaviest pass"),
    "rehearsal": (
        "rehearsal",
        "running out of memory, or failing to evaluate or save; skipping it skips the two above and the three below",
    ),
    "sampler": ("rehearsal", "a sampler whose log-probabilities are not those of the training pass"),
    "rewards": (
        "rehearsal",
        "no group with differing rewards, or samples that are cut off before the reward can read them",
    ),
    "tools": ("rehearsal", "episodes without one valid call, or whose calls all fail; warns of results that are cut"),
    "teacher": ("rehearsal", "warns when over a tenth of the answers that a teacher writes are cut off"),
    "weights_move": ("in flight", "a first update that changes nothing"),
    "reference": ("in flight", "a first DPO loss that is not ln 2, or a first KTO loss that is not ½"),
    "collapse": (
        "in flight",
        "a reward that falls far, or chosen and rejected answers that both become much less likely",
    ),
    "no_gradient": ("in flight", "a long stretch in which no group's rewards differ, unless the task is solved"),
    "cut_off": ("in flight", "samples that used to end, and are now nearly all cut off"),
    "repetition": ("in flight", "samples that collapse into repetition; it only warns while your own reward rises"),
    "non_finite": ("in flight", "three non-finite steps in a row or within twenty; a single one is never applied"),
    "divergence": ("in flight", "five steps in a row with twice the starting loss, and 2 above it"),
    "loss_scale": ("in flight", "fp16 gradients that overflow even at a loss scale of 1"),
    "stall": ("in flight", "no progress for `guards.stall_minutes`; the stacks go to `logs/`"),
    "verdict": ("at the end", "a model that is measurably worse than its base on held-out rows; it is still saved"),
    "saved_model": (
        "at the end",
        "a saved model that is non-finite, unchanged or wiped, or that stock libraries load with other keys or outputs",
    ),
}


@dataclass(frozen=True)
class Finding:
    guard: str
    what: str
    evidence: str
    fix: str
    fatal: bool = True

    def __str__(self) -> str:
        return explain(self.what, self.evidence, self.fix, self.guard)


def enforce(findings: Iterable[Finding], skip: Iterable[str], error: type[FinetuneError]) -> list[Finding]:
    """Raise the first fatal finding whose guard is on, and return the warnings."""
    active = [finding for finding in findings if finding.guard not in skip]
    for finding in active:
        if finding.fatal:
            raise error(finding.what, finding.fix, finding.evidence, finding.guard)
    return active
