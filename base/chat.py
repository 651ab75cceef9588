"""Text and chats as token ids, by a tokenizer of transformers. The engine and replay both encode through here."""

from collections.abc import Mapping, Sequence
from typing import Any


def check_messages(name: str, messages: object) -> None:
    if not isinstance(messages, Sequence) or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise ValueError(f"{name} must be a list of chat messages, and each must be a dict with a 'role'")


def render_chat(
    tokenizer: Any, name: str, messages: Sequence[Any], *, add_generation_prompt: bool, tools: Any = None
) -> str:
    """The text of checked messages. It has its special tokens, so encode it with none added. `name` is for errors."""
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(
            list(messages), tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
        )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template refuses {name}: {error}") from error


def encode_text(tokenizer: Any, name: str, text: str, *, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()  # the tokenizer would answer a lone surrogate with an obscure TypeError
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from error
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
