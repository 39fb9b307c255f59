"""A Replicat's MAP statement, and the switches and REPERROR statements that hold for the MAPs below them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import get_args

from yb_extract.config.settings.row_clauses import ROW_CLAUSES, read_row_clause, with_column_matches
from yb_extract.config.syntax.cursor import Cursor, suggestion
from yb_extract.config.syntax.draft import Draft, Remark
from yb_extract.config.syntax.lexer import Mistake
from yb_extract.mapping.errors import sqlstate_of
from yb_extract.mapping.map_rules import FailurePolicy, MapRule, TableMap
from yb_extract.mapping.row_rules import RowRules
from yb_extract.model.names import identifier
from yb_extract.model.records import ChangeOp
from yb_extract.model.refusals import Response

_CHANGES = ("insert", "update", "delete")
_IGNORE = {f"IGNORE{operation.upper()}S": operation for operation in (*_CHANGES, "truncate")}
_CONVERSIONS: dict[str, dict[ChangeOp, ChangeOp]] = {
    "UPDATEINSERTS": {"insert": "update"},
    "UPDATEDELETES": {"delete": "update"},
    "INSERTUPDATES": {"update": "insert"},
    "INSERTDELETES": {"delete": "insert"},
    "INSERTALLRECORDS": {"update": "insert", "delete": "insert"},
}
_FLAGS = (*_CONVERSIONS, "INSERTMISSINGUPDATES", "HANDLECOLLISIONS", "ALLOWDUPTARGETMAP")
_SWITCHES = {on: on.replace("IGNORE", "GET") for on in _IGNORE} | {on: f"NO{on}" for on in _FLAGS}
"""Each keyword that turns a switch on, and the one that turns it off again."""
_TURNS_ON = {keyword: on for on, off in _SWITCHES.items() for keyword in (on, off)}
SWITCH_KEYWORDS = tuple(_TURNS_ON)
_SWITCH_OPTIONS = ("INSERTALLRECORDS", "HANDLECOLLISIONS", "NOHANDLECOLLISIONS")
"""The switches that are also options of one MAP."""
_OPTIONS = (*ROW_CLAUSES, "KEYCOLS", "SOFTDELETE", "NOINHERIT", "REPERROR", *_SWITCH_OPTIONS)
_RESET = ("RESET", "")
_RESPONSES: tuple[Response, ...] = get_args(Response)
_NO_SQLSTATE = re.compile("(?!02000)(0[0-2]|1[1-9])[0-9]{3}|[0-9]{6,}")
"""Numbers in no class of errors that a server sends."""


def read_switch(cursor: Cursor, draft: Draft) -> None:
    """Handle a switch such as IGNOREDELETES, which holds for the MAP statements below it."""
    draft.switches[_TURNS_ON[cursor.keyword]] = cursor.keyword, draft.place


def read_reperror(cursor: Cursor, draft: Draft) -> None:
    """Handle a REPERROR statement, which holds for the MAP statements below it."""
    draft.add("error_responses", _RESET if cursor.takes("RESET") else _response(cursor))
    draft.switches["REPERROR"] = "REPERROR", draft.place


def _response(cursor: Cursor) -> tuple[str, Response]:
    error, *words = (word.upper() for word in cursor.enclosed("REPERROR"))
    if re.fullmatch("-?[0-9]{1,9}", error):
        error = sqlstate_of(abs(int(error)))
    elif not re.fullmatch("DEFAULT|[0-9A-Z]{5}", error):
        fix = "write REPERROR (DEFAULT, DISCARD), or name a SQLSTATE, as in REPERROR (23505, ABEND)"
        raise cursor.mistake("expected DEFAULT, a SQLSTATE or an error's number", fix)
    if not (response := next((known for known in _RESPONSES if words == [known]), None)):
        fix = "DISCARD also goes on, and keeps the row" if words == ["IGNORE"] else ""
        raise cursor.mistake(f"expected one response of {', '.join(_RESPONSES)}", fix)
    return error, response


def _responses_in_force(draft: Draft) -> list[tuple[str, Response]]:
    responses: list[tuple[str, Response]] = []
    for _, response in draft.placed("error_responses", tuple):
        responses = [] if response == _RESET else [*responses, response]
    return responses


def read_map(cursor: Cursor, draft: Draft) -> None:
    """Handle a MAP statement, under the switches that are in force."""
    source = cursor.table_pattern()
    cursor.option("TARGET")
    rule, rows = MapRule(source, cursor.table_pattern()), RowRules()
    inherited = [on for on in _SWITCHES if draft.switches.get(on, ("",))[0] == on]
    switches, responses, line = set(inherited), _responses_in_force(draft), cursor.line
    while word := cursor.word().upper():
        if word in ROW_CLAUSES:
            rows = read_row_clause(word, cursor, draft, rows)
        elif word == "KEYCOLS":
            rule = replace(rule, key_columns=tuple(dict.fromkeys(map(identifier, cursor.enclosed(word)))))
        elif word == "SOFTDELETE":
            column, *others = cursor.enclosed(word)
            if others or rule.soft_delete:
                raise cursor.mistake("SOFTDELETE takes one column", "write SOFTDELETE (deleted_at)")
            rule = replace(rule, soft_delete=identifier(column))
        elif word == "NOINHERIT":
            rule = replace(rule, omits_children=True)
        elif word == "REPERROR":
            responses.append(_response(cursor))
        elif word in _SWITCH_OPTIONS:
            (switches.add if word in _SWITCHES else switches.discard)(_TURNS_ON[word])
        elif word in cursor.keywords and cursor.line > line:
            raise Mistake(line, "this MAP statement has no semicolon", "end it with ;")
        else:
            fix = suggestion(word, _OPTIONS) or f"MAP takes {', '.join(_OPTIONS)}"
            fix = "it is a switch; give it a line of its own above the MAP" if word in _TURNS_ON else fix
            raise cursor.mistake(f"the MAP option {word[:64]!r} is not supported", fix)
        line = cursor.line
    rule = _under_switches(cursor, replace(rule, rows=with_column_matches(rows, draft)), switches)
    if problem := _contradiction(rule):
        raise cursor.mistake(*problem)
    handles_collisions = "HANDLECOLLISIONS" in switches or rule.inserts_missing_updates
    draft.add("maps", replace(rule, failures=FailurePolicy(handles_collisions, tuple(responses))))
    if handles_collisions:
        draft.set(cursor, "handle_collisions", True)
    cursor.understood += [f"-- under {', '.join(inherited)}"] if inherited else []


def _under_switches(cursor: Cursor, rule: MapRule, switches: set[str]) -> MapRule:
    ignored = frozenset(operation for on, operation in _IGNORE.items() if on in switches)
    converts: dict[ChangeOp, ChangeOp] = {}
    for on in (on for on in _CONVERSIONS if on in switches):
        for operation, written_as in _CONVERSIONS[on].items():
            if operation not in ignored and converts.setdefault(operation, written_as) != written_as:
                raise cursor.mistake(f"{on} and UPDATEDELETES are both in force", "write NOUPDATEDELETES")
    inserts_missing = "INSERTMISSINGUPDATES" in switches
    pairs = tuple(sorted(converts.items()))
    return replace(rule, ignored=ignored, converts=pairs, inserts_missing_updates=inserts_missing)


def _contradiction(rule: MapRule) -> tuple[str, str] | None:
    """Return why a MAP's options cannot all hold, with the fix."""
    if rule.is_history and (changing := _changing_operation(rule)):
        fix = f"write INSERTALLRECORDS, or IGNORE{changing.upper()}S"
        return f"this MAP keeps several rows for one key, so it cannot apply {changing}s by the key", fix
    if rule.soft_delete and (rule.converts or "delete" in rule.ignored):
        return "SOFTDELETE is under a switch that converts operations or ignores deletes", "keep one of them"
    can_be_apart = rule.is_history or (rule.rows.column_map and rule.key_columns)
    if rule.source.table.exact is None and rule.target.table.exact is not None and not can_be_apart:
        fix = "put a * in the target's table name; or keep their keys apart, as with "
        fix += "COLMAP (USEDEFAULTS, origin = @GETENV ('GGHEADER', 'TABLENAME')), KEYCOLS (origin, id)"
        return "several tables cannot share one target", fix
    return None


def _changing_operation(rule: MapRule) -> str | None:
    """Return an operation that the MAP writes as an update or a delete."""
    written = dict[str, str](rule.converts)
    return next((op for op in _CHANGES if op not in rule.ignored and written.get(op, op) != "insert"), None)


def mistakes_across_maps(draft: Draft) -> Iterator[Remark]:
    """Yield the mistakes that show only once the whole file is read."""
    yield from _conflicting_maps(draft)
    maps = draft.placed("maps", MapRule)
    numbers = (one.error_number for _, rule in maps for one in rule.rows.filters)
    raised = {sqlstate_of(number) for number in numbers if number is not None}
    named = [(place, response) for place, rule in maps for response in rule.failures.responses]
    for place, (error, _) in (*draft.placed("error_responses", tuple), *named):
        if _NO_SQLSTATE.fullmatch(error) and error not in raised:
            raised.add(error)
            fix = "name a SQLSTATE; of Oracle's numbers, only 1 and 1403 are understood"
            yield Remark(place, f"neither the target nor a RAISEERROR gives error {int(error)}", fix)


def _conflicting_maps(draft: Draft) -> Iterator[Remark]:
    """Yield a mistake for each MAP that an earlier wildcard overrides, or that writes an earlier one's rows.

    GoldenGate applies every MAP that matches. Whoever relied on that would silently lose a whole target.
    """
    placed = draft.placed("maps", MapRule)
    routes, places = TableMap((rule for _, rule in placed), ()), {rule: place for place, rule in placed}
    for rule, place in places.items():
        name = rule.source.sample
        applied = [one for one in routes.rules(name) if one.target.filled_with(name) == _target(rule)]
        if not any(replace(one, source=rule.source, target=rule.target) == rule for one in applied):
            message = "an earlier MAP takes these tables, to another TARGET or with other options"
            fix = "put the narrower wildcard first; for a second copy, repeat the MAP with the same wildcard"
            yield Remark(place, message, fix)
        elif applied[-1] == rule and (problem := _overlap(applied, draft)):
            yield Remark(place, *problem)


def _target(rule: MapRule) -> tuple[str, str]:
    return rule.target.filled_with(rule.source.sample)


def _overlap(rules: list[MapRule], draft: Draft) -> tuple[str, str] | None:
    """Return why MAPs with one source and one target cannot all be applied, with the fix."""
    rules = list(dict.fromkeys(replace(r, source=rules[0].source, target=rules[0].target) for r in rules))
    if len(rules) > 1 and "ALLOWDUPTARGETMAP" not in draft.keywords:
        fix = "write one MAP; for one MAP for each operation, put ALLOWDUPTARGETMAP above them"
        return "an earlier MAP takes these tables to the same TARGET, with other options", fix
    for one, other in combinations(rules, 2):
        if both := [op for op in _CHANGES if op not in one.ignored | other.ignored]:
            fix = f"put one under IGNORE{both[0].upper()}S, or join their filters with OR"
            return f"two MAPs would write each {both[0]} to the same TARGET", fix
        if one.soft_delete != other.soft_delete or one.failures != other.failures:
            fix = "give both the same SOFTDELETE, HANDLECOLLISIONS, INSERTMISSINGUPDATES and REPERROR"
            return "two MAPs for one TARGET disagree on how it is written", fix
    if any(rule.is_history for rule in rules) and any(map(_changing_operation, rules)):
        return "one MAP keeps a history in this TARGET, and another changes its rows", "write two TARGETs"
    return None
