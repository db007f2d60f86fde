"""Finding the tool calls in a reply, for the models whose format transformers knows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedTokenizerBase


class ParsedReply(NamedTuple):
    content: str
    reasoning: str | None
    calls: list[tuple[str, str]]
    """Each function's name, and its arguments as JSON."""


type ToolCallParser = Callable[[list[int]], ParsedReply | None]
"""Takes the generated token ids. Returns None if they have no call, or a malformed one."""


def create_tool_call_parser(
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    prompt_ids: list[int],
    tools: list[dict[str, Any]],
) -> ToolCallParser | None:
    """Return None if neither the tokenizer nor transformers has a response template."""
    # Only this module has the templates of models that ship none. It is slow to import.
    from transformers.cli.serving.utils import get_response_template, parse_assistant_message

    if get_response_template(tokenizer, config) is None:
        return None

    def parse_tool_calls(token_ids: list[int]) -> ParsedReply | None:
        try:
            content, reasoning, calls = parse_assistant_message(
                tokenizer, config, token_ids, prompt_ids, tools=tools
            )
        except Exception:  # A model can generate anything, such as JSON that is cut short.
            return None
        if not calls:
            return None
        return ParsedReply(content, reasoning, [(call.name, call.arguments) for call in calls])

    return parse_tool_calls
