"""Says which tables a cut-over covers, and fills materialized views."""

import shlex
from collections.abc import Collection, Iterator

from msgspec import Struct

from yb_extract.errors import Code, Problems, YbxError
from yb_extract.extract.schema.projection import as_sent
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.model.structure import Kind, Structure
from yb_extract.pipeline.compare.facts import PipelineFacts
from yb_extract.postgres import sql
from yb_extract.postgres.connection import Connection
from yb_extract.postgres.dialects import Dialect
from yb_extract.postgres.errors import ServerError
from yb_extract.trail.state import Table

_NOT_POPULATED = "55000"
_LARGE_OBJECTS = "pg_largeobject"
# A view's query may turn a time into a date, or any value into text, as the application's sessions would.
_USUAL_SETTINGS = "; ".join(
    f"SET LOCAL {name} TO DEFAULT"
    for name in (
        "TimeZone",
        "DateStyle",
        "IntervalStyle",
        "bytea_output",
        "extra_float_digits",
        "lc_monetary",
    )
)
# The columns for a locale's provider and name differ between releases.
_DATABASE_LOCALE = """
    SELECT pg_encoding_to_char(encoding), datcollate, datctype,
           coalesce(fields ->> 'datlocale', fields ->> 'daticulocale')
    FROM pg_database d, to_jsonb(d) fields WHERE datname = current_database()"""
_DISABLED_CHECKS = """
    SELECT DISTINCT nspname, relname FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
    JOIN pg_namespace n ON n.oid = relnamespace
    WHERE tgisinternal AND tgconstraint <> 0 AND tgenabled IN ('D', 'R')"""


def require_plain_copies(facts: PipelineFacts) -> None:
    """Raise for each table whose copy is not its source's rows. An application cannot go on with those."""
    errors, extract, replicat = [], facts.extract.name, facts.replicat.name
    in_trail = {table.name: table.layout for table in facts.captured.values()}
    for name in filter(facts.is_asked_for, facts.listing.ids):
        shown, layout = display_name(*name), in_trail.get(name)
        if layout and layout.is_transformed:
            message = f"{extract} {'masks' if layout.masks else 'filters'} {shown}"
            errors.append((message, "cut over with an Extract that captures the table as it is"))
        for route in (route for route in facts.routes_of(name).values() if route.is_derived):
            kind = "a filtered or transformed" if any(r.transforms for r in route.rules) else "a second"
            if not route.parent:
                message = f"{replicat} makes {kind} copy of {shown} in {display_name(*route.target)}"
                errors.append((message, "move that MAP to a Replicat of its own"))
    if errors:
        why = "and a cut-over is only for one plain copy of each table"
        raise Problems([YbxError(Code.TARGET_NOT_READY, f"{what}, {why}", fix) for what, fix in errors])


def partial_capture(facts: PipelineFacts, table: Table) -> str:
    """Say how the table's copy differs from it by design, in a way that `compare` allows."""
    entry = facts.entries.get(table.relation_id)
    is_unsent = entry is not None and len(entry.unsent_attnums) > len(table.layout.generated)
    if is_unsent or as_sent(table).layout.column_names != table.layout.column_names:
        return "leaves out some of its columns"
    if table.fingerprint.has_row_filter:
        return "gets only the rows that its publication lets through"
    return "ignores its deletes or truncates" if table.layout.keeps_rows else ""


def partial_copy_problems(facts: PipelineFacts, accepted: Collection[str]) -> Iterator[YbxError]:
    """Yield an error for each table that is captured only in part, unless a DBA has accepted that."""
    for table in facts.captured.values():
        shown = table.layout.name
        if facts.target_of(table.name) and shown not in accepted and (how := partial_capture(facts, table)):
            yield YbxError(
                Code.TARGET_NOT_READY,
                f"the application would not find {shown} as it is, since {facts.extract.name} {how}",
                f"capture the whole table; or if that is meant, add --accept {shlex.quote(shown)}",
            )


def copied_tables(facts: PipelineFacts) -> dict[Name, Name]:
    """Return the target of each source table that is copied, and of its partitioned parents."""
    targets = {name: there for name in facts.listing.ids if (there := facts.target_of(name))}
    parents = {parent for name in targets for parent in facts.source_tree.lineage(name)[1:]}
    return targets | {name: route.target for name in parents if (route := facts.replicat.routes.route(name))}


def excluded_kinds(facts: PipelineFacts) -> set[Kind]:
    """Return the kinds that an EXCLUDE OBJTYPE of either file names."""
    clauses = (*facts.replicat.settings.ddl, *facts.extract.settings.ddl)
    return {kind for clause in clauses if not clause.includes for kind in clause.kinds}


def uncopied_tables(facts: PipelineFacts) -> list[Name]:
    names = (name for name in facts.listing.ids if not facts.source_tree.is_partitioned(name))
    return sorted(name for name in names if not facts.target_of(name))


def target_names(facts: PipelineFacts, copied: dict[Name, Name], name: Name) -> list[Name]:
    """Return what a sequence or a view may be called on the target. It is empty if that is not copied."""
    route = facts.replicat.routes.route(name)
    schemas = sorted({there[0] for here, there in copied.items() if here[0] == name[0]})
    if facts.is_left_out(name) or not (schemas or facts.target_of(name)):
        return []
    return [
        *([route.target] if route else []),
        *((schema, name[1]) for schema in schemas),
        *[name] * (not route),
    ]


class MaterializedView(Struct, frozen=True):
    """A materialized view, as either server's catalog shows it."""

    oid: int
    name: Name
    is_populated: bool
    is_owned: bool


class ViewPair(Struct, frozen=True):
    """A materialized view of the source, and its counterpart."""

    source: MaterializedView
    target: MaterializedView


async def _read_views(connection: Connection) -> list[MaterializedView]:
    return await connection.fetch(
        """SELECT c.oid::bigint AS oid, json_build_array(nspname, relname) AS name,
                  relispopulated AS is_populated, pg_has_role(relowner, 'USAGE') AS is_owned
           FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'm' ORDER BY c.oid""",
        MaterializedView,
    )


async def filled_views(
    facts: PipelineFacts, source: Connection, target: Connection, found: Structure
) -> list[ViewPair]:
    """Return the target's views that have rows at the source, each after those that it reads."""
    copied, filled = copied_tables(facts), (view for view in await _read_views(source) if view.is_populated)
    wanted = {there: view for view in filled for there in target_names(facts, copied, view.name)}
    in_order = found.ordered([subject for subject in found if subject.kind is Kind.MATERIALIZED_VIEW])
    ranks = {subject.relation_id: rank for rank, subject in enumerate(in_order)}
    views = sorted(await _read_views(target), key=lambda view: ranks.get(view.oid, 0))
    return [ViewPair(wanted[view.name], view) for view in views if view.name in wanted]


def view_problems(views: list[ViewPair], role: str, accepted: Collection[str]) -> Iterator[YbxError]:
    """Yield an error for each view that we may not refresh, unless a DBA has filled and accepted it."""
    for view in (pair.target for pair in views if not pair.target.is_owned):
        if not ((shown := display_name(*view.name)) in accepted and view.is_populated):
            yield YbxError(
                Code.PRIVILEGE_MISSING,
                f"on the target, {role} may not refresh {shown}",
                f"run ALTER MATERIALIZED VIEW {sql.name(*view.name)} OWNER TO {sql.name(role)}; "
                f"or refresh it yourself, and add --accept {shlex.quote(shown)}",
            )


async def read_stamp(connection: Connection, dialect: Dialect, view: MaterializedView) -> str:
    """Return a text that changes when a view is refreshed, or nothing if we cannot read the view."""
    version = (
        f"SELECT concat(relfilenode, ':', {dialect.row_version('c')}) FROM pg_class c WHERE oid = {view.oid}"
    )
    try:
        stamp = await connection.value(
            f"""SELECT concat_ws(' ', ({version}), count(*),
                                 sum(hashtextextended(ROW(v.*)::text COLLATE "C", 0)))
                FROM {sql.name(*view.name)} v"""
        )
    except ServerError:
        return ""
    return stamp or ""


async def large_object_problems(source: Connection, accepted: Collection[str]) -> list[YbxError]:
    """Return an error if the source has large objects, which no trail carries."""
    if _LARGE_OBJECTS in accepted or not await source.query("SELECT FROM pg_largeobject_metadata LIMIT 1"):
        return []
    fix = f"copy them with pg_dump once the application has stopped, and add --accept {_LARGE_OBJECTS}"
    return [YbxError(Code.TARGET_NOT_READY, "the source has large objects, which are not copied", fix)]


async def locale_problems(
    source: Connection, target: Connection, accepted: Collection[str]
) -> list[YbxError]:
    """Return an error if the databases sort text, or change its case, by other rules."""
    ours, theirs = [_locale(*(await side.query(_DATABASE_LOCALE))[0]) for side in (source, target)]
    spellings = {text.lower().replace("utf-8", "utf8") for text in (ours, theirs)}
    if "locale" in accepted or len(spellings) == 1:
        return []
    message = f"the source's database sorts and compares text by {ours}, and the target's by {theirs}"
    fix = "create the target's database with the source's locale and encoding; or add --accept locale"
    return [YbxError(Code.TARGET_NOT_READY, message, fix)]


def _locale(encoding: str | None, collate: str | None, ctype: str | None, own: str | None) -> str:
    collate, ctype = ("C" if name == "POSIX" else name for name in (collate, ctype))
    locale = f"the locale {own}" if own else f"LC_COLLATE {collate} and LC_CTYPE {ctype}"
    return f"{locale} in {encoding}"


async def disabled_check_problems(
    facts: PipelineFacts, source: Connection, target: Connection
) -> list[YbxError]:
    """Return an error for each table whose constraints' own triggers are off on the target alone."""
    ours, theirs = [{tuple(row) for row in await side.query(_DISABLED_CHECKS)} for side in (source, target)]
    return [
        YbxError(
            Code.TARGET_NOT_READY,
            f"on the target, the triggers that check the constraints of {display_name(*there)} are disabled",
            f"ALTER TABLE {sql.name(*there)} ENABLE TRIGGER ALL",
        )
        for here, there in sorted(copied_tables(facts).items())
        if there in theirs and here not in ours
    ]


async def refresh_views(target: Connection, views: list[MaterializedView]) -> None:
    """Refresh the views. One that reads a view which is still empty is tried again after the others.

    All are emptied first, since the catalog does not show what a view reads through a function.
    """
    for view in views if len(views) > 1 else ():
        await target.execute(f"REFRESH MATERIALIZED VIEW {sql.name(*view.name)} WITH NO DATA".encode())
    while views:
        waiting = []
        for view in views:
            statement = f"{_USUAL_SETTINGS}; REFRESH MATERIALIZED VIEW {sql.name(*view.name)}"
            try:
                await target.execute(statement.encode())
            except ServerError as refusal:
                waiting.append(view)
                if refusal.sqlstate != _NOT_POPULATED or waiting == views:
                    message = f"on the target, {display_name(*view.name)} cannot be filled: {refusal.primary}"
                    raise YbxError(Code.TARGET_NOT_READY, message, "correct it, and run this again") from None
        views = waiting
