"""Takes one statement apart, word by word. Each keyword's reader says what it expects next."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches

from yb_extract.params.lexer import Mistake, Statement
from yb_extract.params.names import IDENTIFIER, TABLE_NAME, TablePattern, identifier

_SEPARATORS = re.compile(r"[\s,]*")
_WORD = re.compile(r"[^\s,]+")
_KEYWORD = re.compile(r"\w+(?=\()|[^\s,]+")
_ENCLOSED = re.compile(rf"\(\s*(?:{IDENTIFIER.pattern})(?:\s*,\s*(?:{IDENTIFIER.pattern}))*\s*\)")
_WORD_WITH_COMMAS = re.compile(r"\S*?(?=,?(?:\s|$)|,(?:USERID|PASSWORD)\s)", re.IGNORECASE)
_QUOTED = re.compile(r""""(?:[^"]|"")*"|'(?:[^']|'')*'""")
_VARIABLE = re.compile(r"\?([A-Za-z_][A-Za-z0-9_]*)")
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)[^\S\n]*([A-Za-z]*)(?![^\s,])")
_SECONDS_IN = {"SECONDS": 1, "MINUTES": 60, "HOURS": 3600}


def suggestion(word: str, known: Collection[str]) -> str:
    nearest = get_close_matches(word.upper()[:64], known, 1, cutoff=0.7)
    return f"did you mean {nearest[0]}?" if nearest else ""


class Cursor:
    def __init__(self, statement: Statement, environment: Mapping[str, str]) -> None:
        self._text = statement.text
        self._first_line = statement.line
        self._environment = environment
        self._offset = 0
        self.is_secret = False
        """Set for login statements, where any stray word may be part of a password."""

    @property
    def line(self) -> int:
        return self._first_line + self._text.rstrip().count("\n", 0, self._offset)

    def mistake(self, message: str, fix: str = "") -> Mistake:
        return Mistake(self.line, message, fix)

    def at_end(self) -> bool:
        if separators := _SEPARATORS.match(self._text, self._offset):
            self._offset = separators.end()
        return self._offset >= len(self._text)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = None if self.at_end() else pattern.match(self._text, self._offset)
        if match:
            self._offset = match.end()
        return match

    def _fill_variable(self, *, quoted: bool) -> None:
        match = None if self.at_end() else _VARIABLE.match(self._text, self._offset)
        if not match:
            return
        value = self._environment.get(match[1])
        if value is None:
            name = "named here" if self.is_secret else match[1]
            raise self.mistake(
                f"the environment variable {name} is not set", "set it, or quote a value that starts with ?"
            )
        filled, end = value, match.end()
        if quoted:
            if suffix := _WORD.match(self._text, end):
                value, end = value + suffix[0], suffix.end()
            filled = "'" + value.replace("'", "''") + "'"
        self._text = self._text[: match.start()] + filled + self._text[end:]

    def word(self) -> str:
        match = self._take(_KEYWORD)
        return match[0] if match else ""

    def option(self, *known: str) -> str:
        word = self.word()
        if word.upper() in known:
            return word.upper()
        expected = f"expected {' or '.join(known) or 'the end of the statement'}"
        if self.is_secret:
            fix = suggestion(word, known) or "put a value with blanks, commas or semicolons in quotes"
            raise self.mistake(expected, fix)
        raise self.mistake(f"{expected}, found {word[:64]!r}" if word else expected, suggestion(word, known))

    def finish(self) -> None:
        if not self.at_end():
            self.option()

    def value(self, what: str, *, with_commas: bool = False) -> str:
        self._fill_variable(quoted=True)
        if quoted := self._take(_QUOTED):
            quote = quoted[0][0]
            text = quoted[0][1:-1].replace(quote * 2, quote)
        else:
            bare = self._take(_WORD_WITH_COMMAS if with_commas else _WORD)
            text = bare[0] if bare else ""
        if not text:
            raise self.mistake(f"expected {what}")
        return text

    def integer(self, what: str) -> int:
        text = self.value(what)
        if not re.fullmatch("[0-9]{1,12}", text):
            raise self.mistake(f"expected {what} as a whole number, found {text[:64]!r}")
        return int(text)

    def seconds(self) -> float:
        self._fill_variable(quoted=False)
        match = self._take(_DURATION)
        for unit, seconds in _SECONDS_IN.items():
            if match and match[2] and unit.startswith(match[2].upper()):
                return float(match[1]) * seconds
        raise self.mistake("expected a duration", "write it like 30 SECONDS, 5 MINUTES or 1H")

    def identifier(self, what: str) -> str:
        self._fill_variable(quoted=False)
        if match := self._take(IDENTIFIER):
            return identifier(match[0])
        raise self.mistake(f"expected {what}")

    def enclosed(self, keyword: str) -> list[str]:
        """The comma-separated words of a list in parentheses, as they are spelled."""
        match = self._take(_ENCLOSED)
        if not match:
            raise self.mistake(f"expected a list in parentheses after {keyword}", f"write {keyword} (a, b)")
        return IDENTIFIER.findall(match[0])

    def table_pattern(self) -> TablePattern:
        self._fill_variable(quoted=False)
        match = self._take(TABLE_NAME)
        if pattern := match and TablePattern.parse(match[0]):
            return pattern
        raise self.mistake(
            "expected a name of the form schema.table",
            'write it like public.orders, public.* or "Sales"."Q1"',
        )
