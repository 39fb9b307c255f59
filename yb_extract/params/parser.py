"""From a group's name to its settings, or to every mistake in its file at once."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from pydantic import ValidationError
from pydantic_settings import SettingsError

from yb_extract.errors import Code, Problems, YbxError
from yb_extract.params import keywords, replicat
from yb_extract.params.common import GroupSettings
from yb_extract.params.cursor import Cursor, suggestion
from yb_extract.params.draft import LOGIN_KEYWORDS, Draft, Readers
from yb_extract.params.home import Home, group_name
from yb_extract.params.lexer import ENDS_AT_SEMICOLON, Mistake, Statement, statements
from yb_extract.params.replicat import ReplicatSettings
from yb_extract.params.settings import ExtractSettings
from yb_extract.params.text import read_lines

_MOST_MISTAKES = 100
S = TypeVar("S", bound=GroupSettings)


@dataclass(frozen=True)
class Kind(Generic[S]):
    keyword: str
    settings: type[S]
    readers: Readers


EXTRACT = Kind("EXTRACT", ExtractSettings, keywords.READERS)
REPLICAT = Kind("REPLICAT", ReplicatSettings, replicat.READERS)
_REQUIRED = {
    "sourcedb": "SOURCEDB",
    "targetdb": "TARGETDB",
    "trail": "EXTTRAIL",
    "tables": "TABLE",
    "maps": "MAP",
}


def program_of(home: Home, group: str) -> Literal["EXTRACT", "REPLICAT"]:
    draft = Draft(home.path)
    _read_statements(read_lines(home.parameter_file(group)), draft, os.environ, REPLICAT.readers)
    return "REPLICAT" if "group" in draft.values else "EXTRACT"


def load_settings(home: Home, group: str) -> ExtractSettings:
    return _load(home, group, EXTRACT)


def load_replicat_settings(home: Home, group: str) -> ReplicatSettings:
    return _load(home, group, REPLICAT)


def _load(home: Home, group: str, kind: Kind[S]) -> S:
    path, program = home.parameter_file(group), program_of(home, group)
    if program != kind.keyword and program == "REPLICAT":
        message = f"{group_name(group)} is a Replicat, and this command is for an Extract"
        raise YbxError(Code.USAGE, message, "`yb-extract info` lists the groups")
    return parse_settings(read_lines(path), path, home.path, group_name(group), os.environ, kind)


def load_trail_path(home: Home, group: str) -> Path:
    """Whoever only reads a trail need not have the source's password in their environment."""
    draft = Draft(home.path)
    _read_statements(read_lines(home.parameter_file(group)), draft, os.environ, EXTRACT.readers)
    trail = draft.values.get("trail")
    if isinstance(trail, Path):
        return trail
    is_replicat = program_of(home, group) == "REPLICAT"
    return (load_replicat_settings(home, group) if is_replicat else load_settings(home, group)).trail


def parse_settings(
    lines: list[str], path: Path, home: Path, group: str, environment: Mapping[str, str], kind: Kind[S]
) -> S:
    draft = Draft(home)
    mistakes = _read_statements(lines, draft, environment, kind.readers)
    if draft.values.get("group", group) != group:
        mistakes.append(
            Mistake(
                draft.lines["group"], f"{kind.keyword} names another group", f"write {kind.keyword} {group}"
            )
        )
    values: dict[str, Any] = draft.values | draft.lists
    try:
        settings = kind.settings(**values)
        if not mistakes:
            return settings
    except ValidationError as error:
        mistakes += _invalid_values(error, draft, kind.keyword, report_missing=not mistakes)
    except SettingsError as error:
        mistakes.append(Mistake(0, f"a YB_EXTRACT_ environment variable is not valid: {error}"))
    raise Problems(
        [
            YbxError(Code.PARAMETER_INVALID, f"{path}{f':{m.line}' if m.line else ''}: {m.message}", m.fix)
            for m in sorted(mistakes, key=lambda mistake: mistake.line)
        ]
    )


def _read_statements(
    lines: list[str], draft: Draft, environment: Mapping[str, str], readers: Readers
) -> list[Mistake]:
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
            _read_statement(statement, cursor, draft, readers, follows_login=follows_login)
        except Mistake as mistake:
            mistakes.append(mistake)
        follows_login = cursor.is_secret
    return mistakes


def _read_statement(
    statement: Statement, cursor: Cursor, draft: Draft, readers: Readers, *, follows_login: bool
) -> None:
    word = cursor.word().upper()
    if not word:
        return
    if word not in readers:
        fix = suggestion(word, readers)
        # Behind a login, a stray word may be the rest of a password.
        cursor.is_secret = not re.fullmatch(r"\w{1,64}", word) or (follows_login and not fix)
        shown = "at the start of this statement" if cursor.is_secret else word
        raise cursor.mistake(f"unknown parameter {shown}", fix or "see docs/parameters.md for the known ones")
    cursor.is_secret = word in ("SOURCEDB", "TARGETDB", *LOGIN_KEYWORDS)
    readers[word](cursor, draft)
    cursor.finish()
    if word in ENDS_AT_SEMICOLON and not statement.has_semicolon:
        raise Mistake(statement.line, f"this {word} statement has no semicolon", "end it with ;")


def _invalid_values(
    error: ValidationError, draft: Draft, program: str, *, report_missing: bool
) -> Iterator[Mistake]:
    for detail in error.errors():
        name = str(detail["loc"][0])
        problem = detail["msg"].removeprefix("Value error, ").replace("Input", "the value")
        if detail["type"] == "missing":
            if report_missing:  # otherwise it is most likely the statement that was already refused
                yield Mistake(
                    0,
                    f"the file has no {_REQUIRED.get(name, program)} statement",
                    "add one; params/ has examples",
                )
        elif name in draft.lines:
            yield Mistake(draft.lines[name], problem)
        else:
            yield Mistake(0, f"YB_EXTRACT_{name.upper()} in the environment: {problem}")
