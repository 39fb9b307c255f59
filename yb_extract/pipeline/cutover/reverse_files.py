"""Writes the parameter files of the Extract and the Replicat that carry changes back to the old source.

Logins are copied as the original files spell them, so a variable or an alias is never replaced by its value.
"""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from yb_extract.config.loader import review_group
from yb_extract.config.syntax.files import read_lines
from yb_extract.config.syntax.lexer import RawStatement, statements
from yb_extract.config.syntax.parser import LOGIN_KEYWORDS
from yb_extract.daemon.group import Group
from yb_extract.errors import Code, Problems, YbxError
from yb_extract.mapping.map_rules import MapRule
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name, TablePattern
from yb_extract.pipeline.compare.facts import PipelineFacts
from yb_extract.pipeline.cutover.schema import copied_tables, partial_capture, uncopied_tables

_KEYWORD = re.compile(r"\s*(\w*)")
_LOGIN = ("SETENV", *LOGIN_KEYWORDS)
_SWAPPED = {"SOURCEDB": "TARGETDB", "SOURCETIMEOUT": "TARGETTIMEOUT"}
_SWAPPED |= {after: before for before, after in _SWAPPED.items()}
_PLAIN_PASSWORD = re.compile(r"""password[\s=]+[^?\s=]|://[^/@]*:[^/@]*@""", re.IGNORECASE)
_LONGEST_STEM = 20
_OWN_FILES = "or write both reverse files yourself"


@dataclass(frozen=True)
class ReverseNames:
    """The names of a Replicat's reverse groups: REP1_BACK for REP1, REP1_BACK2 for that, and so on."""

    replicat: str

    @classmethod
    def of(cls, name: str) -> "ReverseNames":
        if match := re.fullmatch(r"(.+)_BACK([0-9]{0,2})", name):
            return cls(f"{match[1][:_LONGEST_STEM]}_BACK{int(match[2] or 1) + 1}")
        return cls(f"{name[:_LONGEST_STEM]}_BACK")

    @property
    def extract(self) -> str:
        return f"{self.replicat}_EXT"


def reverse_texts(facts: PipelineFacts, names: ReverseNames, target_tables: list[Name]) -> dict[str, str]:
    """Return the text of each file, by group. `target_tables` are the target's tables that store rows."""
    extract, replicat, copied = facts.extract, facts.replicat, copied_tables(facts)
    rules = [rule for rule in replicat.settings.maps if any(map(rule.source.matches, copied))]
    inverses = [_inverse(rule) for rule in rules]
    if errors := [*(one for one in inverses if isinstance(one, YbxError)), *_lossy_tables(facts, copied)]:
        raise Problems(errors)
    maps = [one for one in inverses if isinstance(one, MapRule)]
    targets = set(copied.values())
    own_tables = [
        name for name in target_tables if name not in targets and any(m.source.matches(name) for m in maps)
    ]
    left_behind = {
        r.target.filled_with(n) for n in uncopied_tables(facts) for r in rules if r.source.matches(n)
    }

    home = replicat.home.path
    path = (
        home / "dirdat" if replicat.trail.is_archive else replicat.trail.prefix.parent
    ) / names.replicat.lower()
    trail = f"EXTTRAIL {_value(f'./{path.relative_to(home)}' if path.is_relative_to(home) else str(path))}"
    heading = (
        f"-- The way back of {replicat.name}. `yb-extract cutover --fallback` keeps any edit of this file."
    )
    key = extract.settings.encrypt_key or (replicat.keys.in_use and replicat.keys.in_use.name)
    extract_lines = [
        f"EXTRACT {names.extract}",
        *_login(replicat),
        trail,
        *([f"ENCRYPTTRAIL {key}"] if key else []),
        *_copied(extract, ("HEARTBEATINTERVAL", "DDL")),
        *(f"TABLEEXCLUDE {_spelled(*name)}" for name in own_tables),
        *dict.fromkeys(f"TABLE {rule.source};" for rule in maps),
    ]
    replicat_lines = [
        f"REPLICAT {names.replicat}",
        *_login(extract),
        trail,
        *_copied(replicat, ("DDL", "ALLOW", "GROUPTRANSOPS")),
        *(f"MAPEXCLUDE {_spelled(*name)}" for name in sorted(left_behind - targets - set(own_tables))),
        *(f"MAP {rule.source}, TARGET {rule.target};" for rule in maps),
    ]
    both = {names.extract: extract_lines, names.replicat: replicat_lines}
    return {name: "\n".join([heading, *lines, ""]) for name, lines in both.items()}


def _inverse(rule: MapRule) -> MapRule | YbxError:
    """Return the MAP that leads from this one's targets back to its sources, or the reason why none does."""
    sources, targets = [], []
    for source, target in ((rule.source.schema, rule.target.schema), (rule.source.table, rule.target.table)):
        if target.spelling.strip('"') == "*":
            sources.append(source.spelling)
            targets.append("*")
        elif source.exact is not None:
            sources.append(_spelled(target.filled_with(source.exact)))
            targets.append(source.spelling)
        else:
            message = f"MAP {rule.source}, TARGET {rule.target} has no inverse: it renames a wildcard's match"
            return YbxError(Code.NOT_REVERSIBLE, message, f"write one MAP for each such name, {_OWN_FILES}")
    return MapRule(
        TablePattern.from_argument(".".join(sources)), TablePattern.from_argument(".".join(targets))
    )


def _lossy_tables(facts: PipelineFacts, copied: Collection[Name]) -> Iterator[YbxError]:
    """Yield an error for each table of which the target gets only some columns, rows or changes."""
    for table in facts.captured.values():
        is_partial = partial_capture(facts, table) or facts.eligibility.skips_changes(table)
        if is_partial and table.name in copied:
            message = f"{facts.extract.name} leaves out columns, rows or changes of {table.layout.name}"
            fix = f"capture the whole table, {_OWN_FILES}"
            yield YbxError(Code.NOT_REVERSIBLE, f"{message}, which a load in reverse would destroy", fix)


def _spelled(*parts: str) -> str:
    """Spell a name so that a parameter file finds no wildcard in it."""
    return re.sub(r"[*?]", r"\\\g<0>", display_name(*parts)).replace("%", "%%")


def _value(text: str) -> str:
    return text if re.fullmatch(r"[\w./-]+", text) else "'" + text.replace("'", "''") + "'"


def _keyword(statement: RawStatement) -> str:
    return next(_KEYWORD.finditer(statement.text))[1].upper()


def _read_statements(group: Group) -> list[tuple[Path, RawStatement]]:
    """Return the statements of a group's file and its includes, in their order and as they are written."""
    places = [place for place, _ in review_group(group.home, group.name, group.kind).understood]
    by_line: dict[tuple[Path, int], list[RawStatement]] = {}
    for path in {place.path for place in places}:
        for statement in statements(read_lines(path)):
            if isinstance(statement, RawStatement):
                by_line.setdefault((path, statement.line), []).append(statement)
    lines = dict.fromkeys((place.path, place.line) for place in places)
    return [(line[0], statement) for line in lines for statement in by_line.get(line, ())]


def _text(statement: RawStatement) -> str:
    return " ".join(line.strip() for line in statement.text.splitlines())


def _copied(group: Group, keywords: Collection[str]) -> list[str]:
    return [_text(statement) for _, statement in _read_statements(group) if _keyword(statement) in keywords]


def _login(group: Group) -> list[str]:
    """Return the lines with which the other kind of group reaches this one's database.

    A password stays in the file that has it: an included file that has only a login is included again.
    """
    own_file, found, lines = group.home.parameter_file(group.name), _read_statements(group), []
    for path, statement in found:
        keyword, text = _keyword(statement), _text(statement)
        if keyword not in (*_LOGIN, *_SWAPPED):
            continue
        if path != own_file and all(_keyword(other) in _LOGIN for there, other in found if there == path):
            lines.append(f"OBEY {_value(str(path))}")
        elif path != own_file and _PLAIN_PASSWORD.search(text):
            message = (
                f"{path} has a password beside other statements, and a password is not copied out of its file"
            )
            fix = f"put USERID and PASSWORD in a file of their own, {_OWN_FILES}"
            raise YbxError(Code.NOT_REVERSIBLE, message, fix)
        else:
            lines.append(_SWAPPED.get(keyword, keyword) + text[len(keyword) :])
    database = group.settings.database_setting.upper()
    if not any(_keyword(statement) == database for _, statement in found):
        given = (name for name in os.environ if name.upper() == f"YB_EXTRACT_{database}")
        lines += [f"{_SWAPPED[database]} ?{name}" for name in given]
    return list(dict.fromkeys(lines))
