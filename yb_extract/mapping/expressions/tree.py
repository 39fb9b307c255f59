"""An expression as it was written, before any table is known."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from yb_extract.model.layout import display_name

Kind = Literal["number", "text", "word", "column", "before", "after", "getenv", "call"]
_COLUMNS = ("column", "before", "after")
RESERVED = frozenset({"AND", "OR", "NOT", "IS", "IN", "NULL", "TRUE", "FALSE"})


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def spelled_column(name: str) -> str:
    is_word = name.upper() in RESERVED or name.startswith("ggs_")
    return f'"{name}"' if is_word and display_name(name) == name else display_name(name)


@dataclass(frozen=True)
class Node:
    """A value, a column, or a call of a function or an operator. Its `str` parses to the same tree."""

    kind: Kind
    text: str
    """The value's text, the column's name, @GETENV's category and key, or what is called."""
    arguments: tuple["Node", ...] = ()
    depth: int = field(default=1, compare=False)
    machine_value: str = field(default="", compare=False)
    """For a @GETENV that describes this machine: its answer."""

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.arguments

    @property
    def columns(self) -> set[str]:
        return {node.text for node in self.walk() if node.kind in _COLUMNS}

    def normalized(self, names: Mapping[str, str]) -> "Node":
        """Return the same tree without @COMPUTE, and with other names for some columns."""
        if (self.kind, self.text, len(self.arguments)) == ("call", "@COMPUTE", 1):
            return self.arguments[0].normalized(names)
        text = names.get(self.text, self.text) if self.kind in _COLUMNS else self.text
        return Node(self.kind, text, tuple(argument.normalized(names) for argument in self.arguments))

    def __str__(self) -> str:
        parts = [str(argument) for argument in self.arguments]
        match self.kind:
            case "number" | "word":
                return self.text
            case "text":
                return quoted(self.text)
            case "column":
                return spelled_column(self.text)
            case "before" | "after":
                return f"@{self.kind.upper()} ({spelled_column(self.text)})"
            case "getenv":
                return f"@GETENV ({', '.join(map(quoted, self.text.split()))})"
        if self.text.startswith("@"):
            return f"{self.text} ({', '.join(parts)})"
        if self.text == "IS NULL":
            return f"({parts[0]} IS NULL)"
        return f"({self.text} {parts[0]})" if len(parts) == 1 else f"({f' {self.text} '.join(parts)})"


def call(name: str, *arguments: Node) -> Node:
    return Node("call", name, arguments, 1 + max((argument.depth for argument in arguments), default=0))


NULL, TRUE, FALSE = (Node("word", word) for word in ("NULL", "TRUE", "FALSE"))
