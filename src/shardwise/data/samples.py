"""The kinds of sample that every shape of data comes down to."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_LOSS = -100

Message = dict[str, Any]
Span = tuple[int, int]


class Text(NamedTuple):
    """A document, or a block of a long one. All of it carries loss."""

    text: str
    opens: bool = True
    closes: bool = True


class Stretch(NamedTuple):
    """Characters whose loss is not their message's: none in a reply, and some in a prompt."""

    turn: int
    field: str
    start: int
    stop: int


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[int]  # the indices of the replies that carry loss
    variables: dict[str, Any]  # for the template: tools, documents and others
    may_be_bare: bool = False  # a prompt and a completion, which can do without a template
    stretches: tuple[Stretch, ...] = ()
    is_spelled: bool = False  # whether a prompt or a completion was text that spelled messages
    is_bare: bool = False  # a transcript, cut in two, which must get no template

    def through(self, turn: int) -> "Chat":
        """Without the messages after that one."""
        return self._replace(
            messages=self.messages[: turn + 1],
            trained=[each for each in self.trained if each <= turn],
            stretches=tuple(each for each in self.stretches if each.turn <= turn),
        )


class Pair(NamedTuple):
    """Two answers to one prompt."""

    chosen: Chat
    rejected: Chat


class Tokens(NamedTuple):
    """A sample that its user has tokenized."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]


Sample = Text | Chat | Pair | Tokens


class Document(NamedTuple):
    """At most `seq_len` tokens that attend to each other. A pair gives two, one after the other."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]  # never the first token, which nothing predicts
    key: int = 0  # a hash of its sample, for splitting off a validation set
    columns: bytes = b""  # its row's other fields as JSON, if they are kept
