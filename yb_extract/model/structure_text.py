"""Works on the SQL in a structure's definitions: splits it, compares it, and gives it other table names."""

import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from yb_extract.model.names import Name
from yb_extract.model.structure import RELATIONS, ROUTINES, TYPES, Kind, SchemaObject, Structure

_CALL = re.compile(r'(?:"((?:[^"\n]|"")+)"|([\w$]+))\s*\(')
_OPERATOR = re.compile(r"\.([-+*/<>=~!@#%^&|`?]+)\(")
_STRING = r"'(?:[^']|'')*+'"
_BODY = r"(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag)"
_NAME = r'(?:"(?:[^"]|"")++"|[^\W\d][\w$]*+)'
_TOKEN = re.compile(rf"{_STRING}|{_BODY}|{_NAME}|\s+|.", re.DOTALL)
_QUALIFIED = re.compile(rf"({_NAME})\.({_NAME})")
_MENTION = re.compile(
    rf"(?P<relation>{_STRING})(?=::reg(?:class|type|proc))|{_STRING}|{_BODY}|(?P<name>{_NAME}\.{_NAME})|{_NAME}",
    re.DOTALL,
)
_BEFORE_TABLE = re.compile(r"(?:\b(?:FROM|JOIN|ONLY|UPDATE|USING) \(*|,\s+\(*)\Z")
_ALIAS_OR_CALL = re.compile(r'\(| [a-z_"]')
_PLAIN_NAME = re.compile(r'"([a-z_][a-z0-9_]*)"')
_VARCHAR = rf"{_STRING}::character varying"
_VARCHAR_LIST = re.compile(
    rf"\((?P<column>{_NAME}(?:\.{_NAME})?)\)::text (?P<test>= ANY|<> ALL) "
    rf"\(\(ARRAY\[(?P<values>{_VARCHAR}(?:, {_VARCHAR})+)\]\)::text\[\]\)|{_STRING}|{_BODY}|{_NAME}",
    re.DOTALL,
)
_REPARSED_LIST = re.compile(rf"ARRAY\[((?:\({_VARCHAR}\)::text(?:, )?)+)\]")
_PLAIN_TEXT = (Kind.COMMENT, Kind.OWNER, Kind.OTHER)
_SQL_OPTIONS = ("default", "collation", "of_type", "signature", "multirange")
_OPTIONS_OF_SOME_SERVERS = ("multirange", "keys")
_NAMED_IN_SQL = RELATIONS | TYPES | ROUTINES | {Kind.COLLATION, Kind.SEQUENCE, Kind.IDENTITY}

_Tree = list["str | _Tree"]


def split(text: str, separator: str) -> list[str]:
    """Split SQL at each comma, or at each blank, that is outside parentheses and quotes."""
    pieces, depth, start = [], 0, 0
    for match in _TOKEN.finditer(text):
        depth += (match[0] in "([") - (match[0] in ")]")
        if not depth and match[0][0] == separator:
            pieces.append(text[start : match.start()].strip())
            start = match.end()
    return [*pieces, text[start:].strip()]


def as_written(definition: str) -> str:
    """Turn the printed form of `varchar_column IN (...)` back into that.

    The server would parse its own printed form into another expression, which it then prints differently.
    """

    def restore(match: re.Match[str]) -> str:
        test = "IN" if match["test"] == "= ANY" else "NOT IN"
        return f"{match['column']} {test} ({match['values']})" if match["column"] else match[0]

    return _VARCHAR_LIST.sub(restore, definition) if "::text[]" in definition else definition


def is_same_sql(one: str, other: str) -> bool:
    """Tell whether two printed definitions differ at most as a dump and a restore can make them differ."""
    return one == other or _parsed(one) == _parsed(other)


def _parsed(text: str) -> _Tree:
    def as_first_printed(match: re.Match[str]) -> str:
        return f"(ARRAY[{', '.join(re.findall(_VARCHAR, match[1]))}])::text[]"

    text = _REPARSED_LIST.sub(as_first_printed, text)
    return _group(match[0] for match in _TOKEN.finditer(text) if not match[0].isspace())


def _group(tokens: Iterator[str]) -> _Tree:
    """Parse up to a closing parenthesis. `(a AND b) AND c`, which BETWEEN leaves, becomes one group."""
    group: _Tree = []
    for token in tokens:
        if token == ")":
            break
        plain = _PLAIN_NAME.fullmatch(token)
        group.append(_group(tokens) if token == "(" else plain[1] if plain else token)
    first = group[0] if group else ""
    if isinstance(first, list) and group[1:2] in (["AND"], ["OR"]) and group[1:2] == first[1:2]:
        return [*first, *group[1:]]
    return group


def _terms(statistics: str) -> set[str]:
    """Return the kinds and columns of extended statistics, which are printed in their table's order."""
    return {term.removesuffix(",") for term in split(statistics, " ")}


def differs(one: SchemaObject, other: SchemaObject) -> bool:
    """Tell whether two objects of one kind are defined differently. They may be of different databases.

    Their own names do not count, nor do facts that only one of the two servers has.
    """
    if one.kind in _PLAIN_TEXT:
        return one.definition != other.definition
    if one.kind is Kind.STATISTICS and _terms(one.definition) == _terms(other.definition):
        other = replace(other, definition=one.definition)
    options = {*one.options, *other.options} - {"position"}
    options -= {o for o in _OPTIONS_OF_SOME_SERVERS if o not in one.options or o not in other.options}
    texts = [
        (one.definition, other.definition),
        *((one.options.get(option, ""), other.options.get(option, "")) for option in options),
        *((a.definition, b.definition) for a, b in zip(one.members, other.members, strict=False)),
    ]
    return (
        not all(is_same_sql(*pair) for pair in texts)
        or [member.name for member in one.members] != [member.name for member in other.members]
        or (one.is_valid, set(one.parameters)) != (other.is_valid, set(other.parameters))
        or len({one.hash_columns, other.hash_columns} - {None}) > 1
        or (one.kind is Kind.OWNED_BY and (one.table, one.column_names) != (other.table, other.column_names))
    )


def moved(structure: Structure, tables: Mapping[Name, Name], schemas: Mapping[str, str]) -> Structure:
    """Return the structure with other names for some relations and schemas, in its definitions too.

    A table's indexes and sequences go to its new schema. Extensions stay where they are, and a function's
    quoted body is not changed. The ids stay, and a schema that is new to the structure is added.
    """
    places: dict[str, Name] = {}
    for subject in structure:
        stays = subject.kind in (Kind.EXTENSION, Kind.OTHER)
        schema = subject.schema if stays else schemas.get(subject.schema, subject.schema)
        name = schemas.get(subject.name, subject.name) if subject.kind is Kind.SCHEMA else subject.name
        if subject.table in tables and subject.table and subject.schema == subject.table[0]:
            schema, name = tables[subject.table][0], tables[subject.table][1] if not subject.parent else name
        if subject.kind is Kind.SEQUENCE:
            schema, name = tables.get(subject.qualified_name, (schema, name))
        places[subject.id] = schema, name
    for link in structure:
        if link.kind is Kind.OWNED_BY:
            places[link.parent] = places[link.id][0], places[link.parent][1]
    changed = [subject for subject in structure if places[subject.id] != subject.qualified_name]
    if not changed:
        return structure
    names = {**tables, **{o.qualified_name: places[o.id] for o in changed if o.kind in _NAMED_IN_SQL}}
    objects = {subject.id: _moved(subject, places[subject.id], names) for subject in structure}
    return replace(structure, objects=_with_schemas(objects))


def _moved(subject: SchemaObject, place: Name, names: Mapping[Name, Name]) -> SchemaObject:
    def renamed(text: str) -> str:
        if "." not in text:
            return text
        if subject.kind in ROUTINES:  # its first line lists types, and an unquoted body may follow
            head, newline, rest = text.partition("\n")
            return (
                _renamed(head, names, has_queries=False) + newline + _renamed(rest, names, has_queries=True)
            )
        has_queries = subject.kind in (Kind.VIEW, Kind.MATERIALIZED_VIEW, Kind.RULE, Kind.POLICY)
        return _renamed(text, names, has_queries=has_queries)

    return replace(
        subject,
        schema=place[0],
        name=place[1],
        table=subject.table and names.get(subject.table, subject.table),
        references=subject.references and names.get(subject.references, subject.references),
        arguments=_PLAIN_NAME.sub(r"\1", renamed(subject.arguments)),
        definition=subject.definition if subject.kind in _PLAIN_TEXT else renamed(subject.definition),
        options={
            key: renamed(text) if key in _SQL_OPTIONS else text for key, text in subject.options.items()
        },
        members=tuple(replace(member, definition=renamed(member.definition)) for member in subject.members),
    )


def _renamed(text: str, names: Mapping[Name, Name], *, has_queries: bool) -> str:
    def rename(match: re.Match[str]) -> str:
        if match["relation"]:
            inner = _renamed(match[0][1:-1].replace("''", "'"), names, has_queries=False)
            is_same = inner == match[0][1:-1].replace("''", "'")
            return match[0] if is_same else "'" + _PLAIN_NAME.sub(r"\1", inner).replace("'", "''") + "'"
        parts = _QUALIFIED.fullmatch(match["name"] or "")
        if not parts or not (new := names.get(old := (_unquoted(parts[1]), _unquoted(parts[2])))):
            return match[0]
        # A query names its columns by their table, so a renamed table gets its old name as an alias.
        is_in_from = has_queries and _BEFORE_TABLE.search(text, max(0, match.start() - 64), match.start())
        needs_alias = is_in_from and new[1] != old[1] and not _ALIAS_OR_CALL.match(text, match.end())
        quoted = ".".join('"' + part.replace('"', '""') + '"' for part in new)
        return f"{quoted} {parts[2]}" if needs_alias else quoted

    return _MENTION.sub(rename, text)


def _unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if name.startswith('"') else name


def _with_schemas(objects: dict[str, SchemaObject]) -> dict[str, SchemaObject]:
    """Make each object need the schema that it is now in, and add the schemas that are missing."""
    ids = {subject.name: subject.id for subject in objects.values() if subject.kind is Kind.SCHEMA}
    old_ids = {subject.id for subject in objects.values() if subject.kind is Kind.SCHEMA}
    for subject in list(objects.values()):
        if not subject.parent and not old_ids.isdisjoint(subject.needs):
            id = ids.setdefault(subject.schema, f"schema:{subject.schema}")
            objects.setdefault(id, SchemaObject(id, Kind.SCHEMA, name=subject.schema))
            objects[subject.id] = replace(
                subject, needs=(id, *(n for n in subject.needs if n not in old_ids))
            )
    return objects


def with_callees(structure: Structure, subjects: Iterable[SchemaObject]) -> list[SchemaObject]:
    """Return the routines among some objects, and all that those may call. The catalog shows no such call."""
    pending, found = [o for o in subjects if o.kind in ROUTINES], dict[str, SchemaObject]()
    candidates = [o for o in structure if o.kind in ROUTINES or o.definition == "operator"] if pending else []
    while pending:
        if (routine := pending.pop()).kind in ROUTINES and routine.id not in found:
            found[routine.id], body = routine, routine.definition.partition("(")[2].casefold()
            called = {quoted.replace('""', '"') or bare for quoted, bare in _CALL.findall(body)}
            for other in candidates:
                symbol = _OPERATOR.search(other.name) if other.definition == "operator" else None
                if other.name.casefold() in called or (symbol and symbol[1] in body):
                    pending += structure.with_needs([other]) if symbol else [other]
    return list(found.values())
