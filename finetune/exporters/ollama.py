"""An Ollama Modelfile, and the Jinja template for the GGUF file beside it. Both give the prompt that was trained.

Ollama takes the Jinja one if it mentions tools or thinking, and llama.cpp's server always does.
"""

from __future__ import annotations

import json
import re

from finetune.data.tokens.chat import MARK
from finetune.data.tokens.prompting import with_preamble
from finetune.inference.tuned import Tuned

_AS_IT_IS = "{% for turn in messages %}{{ turn['content'] + ('' if loop.last else '\\n\\n') }}{% endfor %}"


def modelfile(tuned: Tuned, gguf_name: str) -> str:
    lines = [
        f'FROM "./{gguf_name}"',
        f'TEMPLATE """{_template(tuned) if tuned.saved.uses_template else "{{ .Prompt }}"}"""',
    ]
    # The template falls back on the system prompt too, which covers one that a Modelfile cannot quote.
    if tuned.saved.uses_template and tuned.saved.system and '"' not in tuned.saved.system:
        lines.append(f'SYSTEM """{tuned.saved.system}"""')
    # Greedy, as our verbs are. Ollama's own defaults sample, penalize repeats, and cut a long prompt.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", f"PARAMETER num_ctx {tuned.saved.context}"]
    stops = tuned.tokenizer.convert_ids_to_tokens(list(tuned.saved.stop_ids))
    return "\n".join([*lines, *(f'PARAMETER stop "{stop}"' for stop in stops if stop), ""])


def jinja_template(tuned: Tuned) -> str:
    if not tuned.saved.uses_template:
        return _AS_IT_IS
    # llama.cpp's server sets enable_thinking by itself, so there the trained options cannot be mere defaults.
    return with_preamble(tuned.tokenizer, tuned.saved.prompting, force_options=True)


def _template(tuned: Tuned) -> str:
    """Render conversations of marks, and keep what the template puts between them."""

    def between(*roles: str) -> list[str]:
        text = tuned.prompt([{"role": role, "content": MARK} for role in roles])
        bos = tuned.tokenizer.bos_token if tuned.starts_with_bos() else ""  # llama.cpp adds it
        return [_literal(part) for part in text.removeprefix(bos).split(MARK)]

    before_system, after_system, _ = between("system", "user")
    opening, invitation = between("user")
    _, after_user, after_answer, _ = between("user", "assistant", "user")
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        '{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}{{ if eq .Role "user" }}'
        f"{{{{ .Content }}}}{{{{ if $last }}}}{invitation}{{{{ else }}}}{after_user}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}'
        f"{{{{ .Content }}}}{{{{ if not $last }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"
    )


def _literal(text: str) -> str:
    """Quoted, where Go's template engine or the Modelfile's own quotes would act on it."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if re.search(r'[{"]', text) else text
