"""From a group's name to its settings, or to every mistake in its file at once."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import SettingsError

from yb_extract.errors import Code, Problems, YbxError
from yb_extract.params.cursor import Cursor, suggestion
from yb_extract.params.home import Home, group_name
from yb_extract.params.keywords import LOGIN_KEYWORDS, READERS, REQUIRED, Draft
from yb_extract.params.lexer import ENDS_AT_SEMICOLON, Mistake, Statement, statements
from yb_extract.params.settings import ExtractSettings
from yb_extract.params.text import read_lines

_MOST_MISTAKES = 100


def load_settings(home: Home, group: str) -> ExtractSettings:
    path = home.parameter_file(group)
    return parse_settings(read_lines(path), path, home.path, group_name(group), os.environ)


def load_trail_path(home: Home, group: str) -> Path:
    """Whoever only reads a trail need not have the source's password in their environment."""
    draft = Draft(home.path)
    _read_statements(read_lines(home.parameter_file(group)), draft, os.environ)
    trail = draft.values.get("trail")
    return trail if isinstance(trail, Path) else load_settings(home, group).trail


def parse_settings(
    lines: list[str], path: Path, home: Path, group: str, environment: Mapping[str, str]
) -> ExtractSettings:
    draft = Draft(home)
    mistakes = _read_statements(lines, draft, environment)
    if draft.values.get("group", group) != group:
        mistakes.append(
            Mistake(draft.lines["group"], "EXTRACT names another group", f"write EXTRACT {group}")
        )
    values: dict[str, Any] = draft.values | draft.lists
    try:
        settings = ExtractSettings(**values)
        if not mistakes:
            return settings
    except ValidationError as error:
        mistakes += _invalid_values(error, draft, report_missing=not mistakes)
    except SettingsError as error:
        mistakes.append(Mistake(0, f"a YB_EXTRACT_ environment variable is not valid: {error}"))
    raise Problems(
        [
            YbxError(Code.PARAMETER_INVALID, f"{path}{f':{m.line}' if m.line else ''}: {m.message}", m.fix)
            for m in sorted(mistakes, key=lambda mistake: mistake.line)
        ]
    )


def _read_statements(lines: list[str], draft: Draft, environment: Mapping[str, str]) -> list[Mistake]:
    mistakes: list[Mistake] = []
    follows_login = False
    for statement in statements(lines):
        if len(mistakes) >= _MOST_MISTAKES:
            break
        if isinstance(statement, Mistake):
            mistakes.append(statement)
            continue
        cursor = Cursor(statement, environment)
        try:
            _read_statement(statement, cursor, draft, follows_login=follows_login)
        except Mistake as mistake:
            mistakes.append(mistake)
        follows_login = cursor.is_secret
    return mistakes


def _read_statement(statement: Statement, cursor: Cursor, draft: Draft, *, follows_login: bool) -> None:
    word = cursor.word().upper()
    if not word:
        return
    if word not in READERS:
        fix = suggestion(word, READERS)
        # Behind a login, a stray word may be the rest of a password.
        cursor.is_secret = not re.fullmatch(r"\w{1,64}", word) or (follows_login and not fix)
        shown = "at the start of this statement" if cursor.is_secret else word
        raise cursor.mistake(f"unknown parameter {shown}", fix or "see docs/parameters.md for the known ones")
    cursor.is_secret = word in ("SOURCEDB", *LOGIN_KEYWORDS)
    READERS[word](cursor, draft)
    cursor.finish()
    if word in ENDS_AT_SEMICOLON and not statement.has_semicolon:
        raise Mistake(statement.line, f"this {word} statement has no semicolon", "end it with ;")


def _invalid_values(error: ValidationError, draft: Draft, *, report_missing: bool) -> Iterator[Mistake]:
    for detail in error.errors():
        name = str(detail["loc"][0])
        problem = detail["msg"].removeprefix("Value error, ").replace("Input", "the value")
        if detail["type"] == "missing":
            if report_missing:  # otherwise it is most likely the statement that was already refused
                yield Mistake(
                    0, f"the file has no {REQUIRED[name]} statement", "add one; params/ has examples"
                )
        elif name in draft.lines:
            yield Mistake(draft.lines[name], problem)
        else:
            yield Mistake(0, f"YB_EXTRACT_{name.upper()} in the environment: {problem}")
