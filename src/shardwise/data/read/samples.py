"""The two kinds of sample that every shape of data comes down to."""

from typing import Any, NamedTuple

Message = dict[str, Any]


class Text(NamedTuple):
    """A document, or a block of a long one. All of it carries loss."""

    text: str
    opens: bool = True
    closes: bool = True


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[int]  # the indices of the messages that carry loss
    variables: dict[str, Any]  # for the template: tools, documents and others
    is_pair: bool = False  # a prompt and a completion, which can do without a template
