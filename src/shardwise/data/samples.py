"""The two kinds of sample that every shape of data comes down to."""

from typing import Any, NamedTuple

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
    is_pair: bool = False  # a prompt and a completion, which can do without a template
    stretches: tuple[Stretch, ...] = ()
    is_spelled: bool = False  # whether a prompt or a completion was text that spelled messages

    def through(self, turn: int) -> "Chat":
        """Without the messages after that one."""
        return self._replace(
            messages=self.messages[: turn + 1],
            trained=[each for each in self.trained if each <= turn],
            stretches=tuple(each for each in self.stretches if each.turn <= turn),
        )
