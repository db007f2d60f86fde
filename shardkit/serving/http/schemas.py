"""The request bodies of the OpenAI API, and their conversion to `GenerationRequest`s."""

import base64
import codecs
import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    FailFast,
    Field,
    Tag,
    ValidationError,
    model_validator,
)

from shardkit.runtime.batching.sequence import SamplingParameters
from shardkit.serving.generate_request import resolve_seed
from shardkit.serving.http import settings
from shardkit.serving.http.protocol import ApiError, Conversation, GenerationRequest

# Clients send these values of unimplemented parameters by default. They change nothing.
_NEUTRAL_VALUES: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "store": False,
    "service_tier": "auto",
    "include_obfuscation": False,
    "top_k": -1,
    "min_p": 0,
    "parallel_tool_calls": True,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "annotations": [],
    "detail": "auto",
    "strict": False,
}
_DEFAULT_COMPLETION_TOKENS = 16
_MAX_REPORTED_ERRORS = 8

type StopString = Annotated[str, Field(min_length=1, max_length=settings.MAX_STOP_LENGTH)]
# Without it, a long list would take time and memory for one error per item.
type FailFastList[Item] = Annotated[list[Item], FailFast()]
type TokenId = Annotated[int, Field(ge=0, lt=2**31)]
type TokenIds = Annotated[list[TokenId], FailFast(), Field(min_length=1)]
type LogprobCount = Annotated[int, Field(ge=0, le=settings.MAX_TOP_LOGPROB_COUNT)]
type TokenLimit = Annotated[int, Field(ge=1)]


class _Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_unset_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and value != _NEUTRAL_VALUES.get(name)
        }


def parse_body[Body: _Schema](schema: type[Body], body: bytes) -> Body:
    """Raise a 400 that names each parameter that is invalid or not implemented."""
    try:
        return schema.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        problems: dict[str, str] = {}
        # The deepest error of a union is that of the member that the client meant.
        for details in sorted(error.errors(), key=lambda each: -len(each["loc"])):
            # A location also names the members of unions.
            path = [
                str(part)[:100]
                for part in details["loc"]
                if "[" not in str(part) and part not in ("str", "constrained-str")
            ]
            is_unknown = details["type"] == "extra_forbidden"
            parameter = ".".join(path)
            if not any(other.startswith(f"{parameter}.") for other in problems):
                problems.setdefault(parameter, "Not implemented" if is_unknown else details["msg"])
            if len(problems) == _MAX_REPORTED_ERRORS:
                break
        reported = list(problems.items())
        message = " ".join(f"{name or 'The body'}: {problem}." for name, problem in reported)
        raise ApiError(400, message, reported[0][0] or None) from None


class ReloadBody(_Schema):
    shards: Annotated[str, Field(min_length=1)]
    revision: str | None = None


class StreamOptions(_Schema):
    include_usage: bool = False


class GenerationBody(_Schema):
    model: str | None = None
    max_tokens: TokenLimit | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=settings.MAX_CHOICE_COUNT)] = 1
    stop: StopString | Annotated[list[StopString], Field(max_length=settings.MAX_STOP_COUNT)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    # These label a request, and have no effect on its reply.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    def _create_request(
        self,
        request_id: str,
        prompts: list[Any],
        *,
        max_new_tokens: int | None,
        top_logprob_count: int | None,
    ) -> GenerationRequest:
        if len(prompts) * self.n > settings.MAX_CHOICE_COUNT:
            raise ApiError(
                400,
                f"{len(prompts):,} prompts with n={self.n} exceed {settings.MAX_CHOICE_COUNT} "
                "choices. Split the request.",
                "prompt",
            )
        return GenerationRequest(
            request_id=request_id,
            prompts=prompts,
            choices_per_prompt=self.n,
            max_new_tokens=max_new_tokens,
            sampling=SamplingParameters(
                temperature=self.temperature,
                top_p=self.top_p,
                seed=resolve_seed(self.seed),
                top_logprob_count=top_logprob_count,
            ),
            stop_strings=[self.stop] if isinstance(self.stop, str) else self.stop,
            ignore_eos=self.ignore_eos,
        )


def _classify_prompt(prompt: object) -> str:
    """Select one member of the union, so that the others' errors are not reported."""
    if not isinstance(prompt, list):
        return "str"
    if all(isinstance(item, list) for item in prompt[:1]):
        return "list[list]"
    return "list[str]" if isinstance(prompt[0], str) else "list[int]"


class CompletionBody(GenerationBody):
    prompt: Annotated[
        Annotated[str, Tag("str")]
        | Annotated[TokenIds, Tag("list[int]")]
        | Annotated[FailFastList[str], Tag("list[str]")]
        | Annotated[FailFastList[TokenIds], Tag("list[list]")],
        Discriminator(_classify_prompt),
    ]
    logprobs: LogprobCount | None = None

    def create_request(self, request_id: str) -> GenerationRequest:
        if not self.prompt:
            raise ApiError(400, "prompt is empty.", "prompt")
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return self._create_request(
            request_id,
            [self.prompt] if is_single else list(self.prompt),
            max_new_tokens=self.max_tokens or _DEFAULT_COMPLETION_TOKENS,
            top_logprob_count=self.logprobs,
        )


class ImageUrl(_Schema):
    url: str

    def read_image(self) -> bytes:
        header, _, data = self.url.partition(",")
        if header.startswith("data:") and header.endswith(";base64"):
            with suppress(ValueError):
                return base64.b64decode(data)
        raise ApiError(
            400,
            "image_url.url must have the form data:image/png;base64,DATA. The server fetches no "
            "URLs.",
            "messages",
        )


class ContentPart(_Schema):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    def convert_part(self) -> dict[str, Any]:
        if self.type == "text" and self.text is not None:
            return {"type": "text", "text": self.text}
        if self.type == "image_url" and self.image_url is not None:
            return {"type": "image", "image": self.image_url.read_image()}
        raise ApiError(400, f"A part of type {self.type} needs the field {self.type}.", "messages")


class FunctionCall(_Schema):
    name: str
    arguments: str


class ToolCall(_Schema):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int | None = None
    """Clients copy it from a streamed reply."""

    def convert_call(self) -> dict[str, Any]:
        """Chat templates expect the arguments as a mapping."""
        try:
            arguments = json.loads(self.function.arguments or "{}")
        except (ValueError, RecursionError):
            raise ApiError(400, "A tool call's arguments are not JSON.", "messages") from None
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class Message(_Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[ContentPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: FailFastList[ToolCall] = []
    tool_call_id: str | None = None

    def convert_message(self) -> dict[str, Any]:
        message = self.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
        if self.role == "developer":  # The API's newer name, which few templates know.
            message["role"] = "system"
        message["content"] = self.content
        if isinstance(self.content, list):
            parts = [part.convert_part() for part in self.content]
            is_text = all("text" in part for part in parts)
            message["content"] = "\n".join(part["text"] for part in parts) if is_text else parts
        if self.tool_calls:
            message["tool_calls"] = [call.convert_call() for call in self.tool_calls]
        return message


class FunctionDefinition(_Schema):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Schema):
    type: Literal["function"]
    function: FunctionDefinition


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], FailFast(), Field(min_length=1)]
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    tools: FailFastList[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"

    def create_request(self, request_id: str) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs requires logprobs=true.", "top_logprobs")
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools]
        conversation = Conversation(
            [message.convert_message() for message in self.messages],
            tools if tools and self.tool_choice == "auto" else None,
        )
        return self._create_request(
            request_id,
            [conversation],
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            top_logprob_count=self.top_logprobs if self.logprobs else None,
        )
