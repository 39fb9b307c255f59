"""Checks an expression's columns and types against a layout, and compiles it to closures over a raw row."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from yb_extract.errors import Code, YbxError
from yb_extract.mapping.errors import ColumnLost
from yb_extract.mapping.expressions import terms, times
from yb_extract.mapping.expressions.functions import FUNCTIONS
from yb_extract.mapping.expressions.header import FACTS, Header, Use
from yb_extract.mapping.expressions.parser import ExpressionMistake, parse_expression
from yb_extract.mapping.expressions.terms import Evaluate, Mistyped, Term, Type, constant
from yb_extract.mapping.expressions.tree import Node, quoted
from yb_extract.model.layout import display_name
from yb_extract.model.row_codec import RAW_NOT_SENT, RAW_NULL, RawRow

_WORDS = {
    "NULL": constant(terms.NULL_TYPE, None),
    "TRUE": constant(terms.BOOLEAN, True),
    "FALSE": constant(terms.BOOLEAN, False),
}
_BIGINT_DIGITS = 18


@dataclass(frozen=True)
class Compiled:
    """An expression that is ready for the rows of one layout."""

    clause: str
    """Names the clause and its line, for messages."""
    type: Type
    evaluate: Evaluate
    """Gives None for NULL. It raises ValueError or ArithmeticError if there is no value, or one is unsent."""
    reads: frozenset[str]
    """The columns that it reads, by their present names."""
    uses: frozenset[Use]

    @property
    def is_repeatable(self) -> bool:
        """Whether the same row always gives the same value."""
        return self.uses <= {"table"}


def compile_expression(
    node: Node, clause: str, header: Header, renames: Mapping[str, str], wanted: Type | None = None
) -> Compiled:
    """Compile an expression for the header's layout. `renames` gives the present names of renamed columns."""
    compiler = _Compiler(clause, header, renames)
    try:
        term = compiler.term(node)
        term = terms.convert(term, wanted) if wanted else term
    except (Mistyped, ExpressionMistake) as mistake:
        message = f"{clause} does not fit {header.layout.name}: {mistake.message}"
        raise YbxError(Code.MAPPING_INVALID, message, mistake.fix or "correct the clause") from None
    return Compiled(clause, term.type, term.evaluate, frozenset(compiler.reads), frozenset(compiler.uses))


class _Compiler:
    def __init__(self, clause: str, header: Header, renames: Mapping[str, str]) -> None:
        self._clause, self._header, self._renames = clause, header, renames
        self._layout = header.layout
        self.reads: set[str] = set()
        self.uses: set[Use] = set()

    def term(self, node: Node) -> Term:
        match node.kind:
            case "number":
                is_small = node.text.isdigit() and len(node.text) <= _BIGINT_DIGITS
                return constant(terms.BIGINT if is_small else terms.NUMERIC, Decimal(node.text))
            case "text":
                return constant(terms.TEXT, node.text, node.text)
            case "word":
                return _WORDS[node.text]
            case "column":
                return self._column(self._renames.get(node.text, node.text))
            case "before" | "after":
                return self._image(node)
            case "getenv":
                return self._getenv(node)
        return self._call(node)

    def _call(self, node: Node) -> Term:
        if node.text == "@DATENOW":
            self.uses.add("clock")
            return Term(terms.TIMESTAMPTZ, lambda _: times.now() // times.SECOND * times.SECOND)
        if node.text == "@TOKEN":
            return self._token(node.arguments[0].text)
        arguments = [self.term(argument) for argument in node.arguments]
        if node.text == "@RANGE" and len(arguments) == 2:
            if not self._layout.key:
                raise Mistyped("@RANGE has no key to divide the rows by", "name columns after the total")
            arguments += map(self._column, self._layout.key)
        try:
            return FUNCTIONS[node.text].build(arguments)
        except Mistyped as mistake:
            raise Mistyped(f"{mistake.message}, in {str(node)[:120]}", mistake.fix) from None

    def _column(self, name: str) -> Term:
        names = self._layout.column_names
        if name not in names:
            raise ColumnLost(self._clause, self._layout, name, self._fix_for_lost(name))
        self.reads.add(name)
        place = names.index(name)
        type_ = terms.type_of(self._layout.columns[place])
        read = type_.read

        # The marker of an unsent value is no UTF-8, so `decode` refuses it at no cost to other rows.
        def text(row: RawRow) -> Any:
            return None if (raw := row[place]) is RAW_NULL else raw.decode()

        def value(row: RawRow) -> Any:
            return None if (raw := row[place]) is RAW_NULL else read(raw.decode())

        return Term(type_, text if read is str else value)

    def _fix_for_lost(self, name: str) -> str:
        if name in self._layout.generated:
            return "the server does not stream a generated column, so write its expression out"
        by_folded = {column.casefold(): column for column in self._layout.column_names}
        if nearest := get_close_matches(name.casefold()[:64], by_folded, 1, cutoff=0.7):
            return f"did you mean {display_name(by_folded[nearest[0]])}?"
        return f"correct the clause; a text stands in single quotes, as in {quoted(name[:64])}"

    def _image(self, node: Node) -> Term:
        self.uses.add("old")
        type_, value, _ = self._column(self._renames.get(node.text, node.text))
        header = self._header
        if node.kind == "before":
            unsent = [RAW_NOT_SENT] * len(self._layout.columns)
            return Term(type_, lambda _: None if header.op == "insert" else value(header.old or unsent))
        return Term(type_, lambda _: value(header.new) if header.new else None)

    def _getenv(self, node: Node) -> Term:
        if not (fact := FACTS.get(node.text)):
            self.uses.add("environment")
            return constant(terms.TEXT, node.machine_value)
        self.uses.add(fact.use)
        header, value = self._header, fact.value
        return Term(fact.type, lambda _: value(header))

    def _token(self, name: str) -> Term:
        if (definition := dict(self._layout.tokens).get(name.upper())) is None:
            message = f"the trail has no token {quoted(name[:64])} for this table"
            raise Mistyped(message, "define it with TOKENS in the Extract's TABLE statement")
        node = parse_expression(definition)
        if node.columns or any(part.text == "@TOKEN" and part.kind == "call" for part in node.walk()):
            raise Mistyped(f"the token {quoted(name[:64])} reads a column or a token")
        self.uses.add("header")  # the Extract's file can change even a constant, and no row then changes
        type_, evaluate, _ = self.term(node)
        return Term(type_, evaluate)
