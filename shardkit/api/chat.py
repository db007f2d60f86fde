"""`chat`: a conversation in the terminal, with ranks that are started on this machine."""

import os

from shardkit import dtypes
from shardkit.serving.conversation import run_conversation
from shardkit.serving.generate_launcher import start_session
from shardkit.serving.generate_protocol import SessionOptions
from shardkit.serving.generate_request import create_generation_settings, resolve_seed


def chat(
    shards: str | os.PathLike[str],
    *,
    system: str | None = None,
    max_new_tokens: int = 2048,
    kernel_inject: bool | None = None,
    dtype: object = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    trust_remote_code: bool = False,
    tp: int | None = None,
    revision: str | None = None,
) -> list[dict[str, str]]:
    """Read one message per line of stdin, and stream each reply to stdout. Return the messages.

    `system` is the system prompt. The line "/clear" starts a new conversation. In a terminal,
    Ctrl-C stops a reply and Ctrl-D returns. The other arguments are those of `generate`.
    """
    options = SessionOptions(
        settings=create_generation_settings(max_new_tokens, temperature=temperature, top_p=top_p),
        seed=resolve_seed(seed),
        kernel_inject=kernel_inject,
        dtype=dtypes.parse_target_dtype(dtype),
        trust_remote_code=trust_remote_code,
        use_chat_template=True,
        is_streamed=True,
        is_conversation=True,
    )
    with start_session(shards, options, tp=tp, revision=revision) as session:
        session.load_model()
        return run_conversation(session, system)
