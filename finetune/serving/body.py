"""The body of a request for a chat or a completion, as OpenAI's reference defines it."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from finetune.common.errors import UsageError
from finetune.config.schema import is_no_template_option
from finetune.data.rows.blocks import Tool
from finetune.data.rows.conversations import Conversation
from finetune.inference.grammars import Form, is_strict
from finetune.inference.options import Decoding, as_conversation

_USUAL_TOKENS, _MOST_CHOICES, _MOST_LOGPROBS = 1024, 16, 20
# Any other option could change the answer, so it is refused unless it is empty or has the value that changes nothing.
_HARMLESS = re.compile(r"user|metadata|store|service_tier|safety_identifier|prompt_cache_\w+")
_NEUTRAL = {"repetition_penalty": 1, "top_k": -1, "best_of": 1, "modalities": ["text"]}

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")

Limit = Annotated[int, Field(gt=0, le=2**63)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class JsonSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    """Beside `json_object`, as llama.cpp's clients send it."""


class Named(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    function: Named


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1)


class SomeTools(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Body(BaseModel, extra="allow", allow_inf_nan=False):
    model: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[Annotated[dict[str, Any], Field(min_length=1)]] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | SomeTools | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt: str | list[str] | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] | None = None
    logprobs: bool | Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] | None = None
    """A switch in a chat, and a number in a completion."""
    top_logprobs: Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] | None = None
    n: Annotated[int, Field(gt=0, le=_MOST_CHOICES)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def decoding(self) -> Decoding:
        limit = self.max_completion_tokens or self.max_tokens or _USUAL_TOKENS
        return Decoding.of(limit, self.temperature, 1 if self.top_p is None else self.top_p, self.seed)

    def sampling_options(self, is_chat: bool, vocabulary: int) -> dict[str, Any]:
        """Those fields of the sampler's `Request` that it sets, and that `Decoding` does not have."""
        options = {name: getattr(self, name) for name in ("logit_bias", "frequency_penalty", "presence_penalty")}
        options = {name: value for name, value in options.items() if value}
        if max(self.logit_bias or [0]) >= vocabulary:
            raise UsageError(
                f"logit_bias names a token that this model lacks: it has {vocabulary:,}.", "Use its own ids."
            )
        if self.top_logprobs and not (is_chat and self.logprobs):
            raise UsageError("top_logprobs needs a chat with logprobs.", "Set logprobs to true.")
        if is_chat and self.logprobs:
            options["top_log_probs"] = self.top_logprobs or 0
        elif not is_chat and self.logprobs is not None and self.logprobs is not False:
            options["top_log_probs"] = int(self.logprobs)
        return options

    def conversation(self) -> Conversation:
        if name := next(filter(is_no_template_option, self.chat_template_kwargs or ()), None):
            raise UsageError(f"chat_template_kwargs cannot set {name[:60]}.", "Remove it.")
        conversation = as_conversation(self.messages, None if self.tool_choice == "none" else self.tools)
        for function in (tool["function"] for tool in conversation.tools or ()):
            if not (isinstance(function.get("name"), str) and _TOOL_NAME.fullmatch(function["name"])):
                raise UsageError("A tool has no name that a call can hold.", "Use letters, digits, _ and -.")
            if not isinstance(function.get("parameters") or {}, dict):
                raise UsageError(f"The parameters of {function['name']} are no object.", "Give a JSON schema.")
        return conversation._replace(options=self.chat_template_kwargs)

    def texts(self) -> list[str]:
        if self.messages or self.tools:
            raise UsageError("A completion takes no messages or tools.", "Ask /v1/chat/completions.")
        texts = [self.prompt] if isinstance(self.prompt, str) else self.prompt or []
        if not 0 < len(texts) * (self.n or 1) <= _MOST_CHOICES:
            raise UsageError("prompt is missing, or asks for too many answers.", f"Give 1 to {_MOST_CHOICES} texts.")
        return texts

    def form(self, tools: list[Tool]) -> Form | None:
        """None if the model may write anything."""
        choice = self.tool_choice
        must_call = choice == "required"
        named = None
        if isinstance(choice, NamedTool):
            must_call = True
            named = [choice.function.name]
        elif isinstance(choice, SomeTools):
            must_call = choice.allowed_tools.mode == "required"
            named = [tool.function.name for tool in choice.allowed_tools.tools]
        if named is not None:
            if unknown := set(named) - {tool["function"]["name"] for tool in tools}:
                raise UsageError(f"tool_choice names {min(unknown)[:60]}, which is not in tools.", "Add it there.")
            tools = [tool for tool in tools if tool["function"]["name"] in named]
        if must_call and not tools:
            raise UsageError("tool_choice asks for a call, and there is no tool.", "Give tools.")
        schema = self._schema()
        if schema is None and not (must_call or named or any(map(is_strict, tools))):
            return None
        return Form(schema, tools, must_call, self.most_calls)

    @property
    def most_calls(self) -> int | None:
        return 1 if self.parallel_tool_calls is False or isinstance(self.tool_choice, NamedTool) else None

    def _schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return wanted.definition or {"type": "object"}
        if wanted.json_schema is None:
            raise UsageError("response_format has no json_schema.", 'Give it as {"name": …, "schema": …}.')
        return wanted.json_schema.definition


def read_body(content: bytes) -> Body:
    try:
        body = Body.model_validate_json(content)
    except ValidationError as error:
        # An option with several forms has an error for each. The form that was meant has more than the wrong type.
        errors = error.errors()
        best = next(
            (each for each in errors if not each["type"].endswith(("_type", "_parsing", "literal_error"))), errors[0]
        )
        missing = f": {best['loc'][-1]}" if best["type"] == "missing" else ""
        raise UsageError(f"{(*best['loc'], 'The request')[0]}: {best['msg']}{missing}.", "") from None
    for option, value in (body.model_extra or {}).items():
        if value and value != _NEUTRAL.get(option) and not _HARMLESS.fullmatch(option):
            raise UsageError(f"{option[:60]} is not supported.", "For that, export the model and serve it with vLLM.")
    return body
