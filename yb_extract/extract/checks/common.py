"""The checks that apply to every source, and those for PostgreSQL alone."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import partial

from yb_extract.errors import Code, YbxError
from yb_extract.errors.findings import Finding, error, warning
from yb_extract.extract.checks.survey import SourceSurvey, note, table_error
from yb_extract.extract.schema.publication import join_by_handover, publish_by_hand
from yb_extract.model.layout import display_name
from yb_extract.postgres import sql
from yb_extract.postgres.dialects import YugabyteDialect
from yb_extract.postgres.errors import NEW_SLOT
from yb_extract.postgres.replication import heartbeat_table, publications

_OLDEST_POSTGRES = 14
_MONEY_DIGITS = 2


def findings(facts: SourceSurvey) -> Iterator[Finding]:
    if not isinstance(facts.dialect, YugabyteDialect):
        yield from _postgres(facts)
    yield from _server(facts)
    yield from _privileges(facts)
    yield from _publications(facts)
    yield from _refused_writes(facts)
    yield from _patterns(facts)
    yield from _tables(facts)


def _postgres(facts: SourceSurvey) -> Iterator[Finding]:
    dialect, server_facts = facts.dialect, facts.server_facts
    if dialect.major < _OLDEST_POSTGRES:
        yield error(
            Code.SERVER_NOT_READY, f"{dialect} is too old", f"use PostgreSQL {_OLDEST_POSTGRES} or later"
        )
    elif release := publications.release_that_publishes_safely(dialect):
        message = f"{dialect} can fail to stream a table that is published by hand while it is being written"
        fix = (
            f"update to {release} or later; until then, LOCK TABLE ... IN SHARE MODE in the same transaction"
        )
        yield warning(Code.SERVER_CAVEAT, message, fix)
    if server_facts.wal_level != "logical":
        fix = "ALTER SYSTEM SET wal_level = logical, and restart the server"
        yield error(Code.SERVER_NOT_READY, f"wal_level is {server_facts.wal_level}", fix)
    if server_facts.is_standby:
        message = "the server is a standby, where no heartbeat can be written"
        yield error(Code.SERVER_NOT_READY, message, "point SOURCEDB at the primary")
    if "*" in (server_facts.synchronous_standby_names or ""):
        message = "synchronous_standby_names has a *, so the Extract can count as a synchronous standby"
        yield warning(Code.SERVER_CAVEAT, message, "name the standbys")
    if facts.eligibility.plugin != dialect.default_plugin or facts.settings.lsn_type != "SEQUENCE":
        message = "PLUGIN yboutput and LSNTYPE HYBRID_TIME exist only on YugabyteDB"
        yield error(Code.SERVER_NOT_READY, message, "remove them from the parameter file")
    yield note(
        "while a table is published, PostgreSQL refuses its updates and deletes if its key is dropped",
        "drop the old key and add the new one in one transaction",
    )


def _server(facts: SourceSurvey) -> Iterator[Finding]:
    limit = facts.server_facts.max_replication_slots
    taken = [slot.slot_name for slot in facts.slots]
    if limit is not None and len(taken) >= limit and facts.slot_name not in taken:
        yield error(
            Code.SERVER_NOT_READY,
            f"all {limit} replication slots are taken: {', '.join(taken)}",
            "SELECT pg_drop_replication_slot('...') for an unused one, or raise max_replication_slots",
        )
    if facts.server_facts.encoding == "SQL_ASCII":
        message = "the database's encoding is SQL_ASCII, so a value that is not UTF-8 will stop the stream"
        fix = "if one does, fix it, and then `unregister` and `register` the Extract"
        yield warning(Code.SERVER_CAVEAT, message, fix)
    if facts.money_digits not in (None, _MONEY_DIGITS):
        message = (
            f"lc_monetary gives money {facts.money_digits} decimals, and the trail's text has {_MONEY_DIGITS}"
        )
        fix = "give a database target the same lc_monetary; a Python reader gets the amounts from `typed`"
        yield warning(Code.SERVER_CAVEAT, message, fix)
    registration = facts.state.registration
    if registration and set(registration.publications) != set(facts.publication_names):
        message = f"the slot was registered for publication {', '.join(registration.publications)}"
        yield error(
            Code.PUBLICATION_UNSUITABLE, message, f"put the PUBLICATION line back as it was, or {NEW_SLOT}"
        )
    if registration and facts.settings.plugin not in (None, registration.slot.plugin):
        message = f"the slot was made with plugin {registration.slot.plugin}, and keeps it"
        yield warning(Code.SERVER_CAVEAT, message, "unregister and register again to change it")


def _privileges(facts: SourceSurvey) -> Iterator[Finding]:
    role, found = sql.name(facts.role), facts.heartbeat
    if not facts.server_facts.may_replicate:
        # Managed services grant this through a role of their own, so only the server's refusal is final.
        finding = warning if facts.state.registration or facts.server_facts.has_managed_replication else error
        yield finding(
            Code.PRIVILEGE_MISSING, f"role {role} may not replicate", f"ALTER ROLE {role} REPLICATION"
        )
    ours = [publications.heartbeat_publication(facts.settings.group)]
    ours += facts.publication_names if facts.owns_publication else ()
    is_to_create = not facts.state.registration and not all(name in facts.publications for name in ours)
    if is_to_create and not facts.server_facts.may_create:
        yield error(
            Code.PRIVILEGE_MISSING,
            f"role {role} may not create our schema and publications",
            f"GRANT CREATE ON DATABASE {sql.name(facts.database)} TO {role}, "
            "or have a DBA run what `yb-extract register NAME --print-sql` prints",
        )
    if found.table_oid and not (found.is_writable and (found.is_owned or ours[0] in facts.publications)):
        yield error(
            Code.PRIVILEGE_MISSING,
            f"role {role} may not write or publish {heartbeat_table.QUALIFIED}",
            "have a DBA run what `yb-extract register NAME --print-sql` prints",
        )


def _publications(facts: SourceSurvey) -> Iterator[Finding]:
    for name in facts.publication_names:
        publication = facts.publications.get(name)
        if publication and (withheld := publication.withheld(facts.dialect)):
            yield error(
                Code.PUBLICATION_UNSUITABLE,
                f"publication {display_name(name)} does not publish {', '.join(withheld)}",
                f"ALTER PUBLICATION {sql.name(name)} SET (publish = 'insert, update, delete, truncate')",
            )
        elif not publication and facts.state.registration:
            yield error(Code.STREAM_UNUSABLE, f"publication {display_name(name)} was dropped", NEW_SLOT)
        elif not publication and not facts.owns_publication:
            yield error(
                Code.PUBLICATION_UNSUITABLE,
                f"publication {display_name(name)} does not exist{_nearest(name, list(facts.publications))}",
                f"{publications.create_sql(name)} FOR TABLE ..., or remove the PUBLICATION line",
            )


def _refused_writes(facts: SourceSurvey) -> Iterator[Finding]:
    """Report publications that make the server refuse writes. One that we do not use does the same harm."""
    captured = {table.name for table in facts.capturable}
    for refusal in facts.refusals:
        problem = YbxError(Code.PUBLICATION_UNSUITABLE, refusal.message, refusal.fix)
        if refusal.publication in facts.publication_names:
            yield Finding("error", problem, stops=facts.is_first_time and refusal.table in captured)
        else:
            yield Finding("warning", problem)


def _patterns(facts: SourceSurvey) -> Iterator[Finding]:
    names = facts.listing.ids.keys()
    for pattern in facts.settings.tables:
        if pattern.exact and pattern.exact not in names:
            # Once registered, a dropped table or one yet to be created must not hold up the others.
            finding = error if facts.is_first_time else warning
            nearest = _nearest(display_name(*pattern.exact), [display_name(*name) for name in names])
            message = f"table {display_name(*pattern.exact)} does not exist{nearest}"
            yield finding(Code.TABLE_NOT_CAPTURABLE, message, "correct its TABLE line, or create it")
        elif not pattern.exact and not any(map(pattern.matches, names)):
            yield warning(Code.TABLE_NOT_CAPTURABLE, f"TABLE {pattern} matches no table yet")


def _tables(facts: SourceSurvey) -> Iterator[Finding]:
    selection, server_facts, role = facts.eligibility.selection, facts.server_facts, sql.name(facts.role)
    for table in facts.selected:
        name = table.display_name
        if found := facts.eligibility.obstacle(table):
            is_asked_for = selection.names(table.lineage) or found.is_in_the_file
            is_asked_for &= not facts.eligibility.is_undecided(table)  # the decision needs the new slot
            finding = partial(table_error, facts) if is_asked_for else warning
            yield finding(Code.TABLE_NOT_CAPTURABLE, f"{name} cannot be captured: {found.reason}", found.fix)
            continue
        if not table.is_published and table.relation_id in facts.untracked:
            why = join_by_handover(table, facts.settings.group)
            yield warning(Code.PUBLICATION_UNSUITABLE, f"{name} waits: {why}")
        elif not table.is_published and not (facts.owns_publication and table.is_owned):
            why = publish_by_hand(table, facts.publication_names[0])
            yield warning(Code.PUBLICATION_UNSUITABLE, f"{name} waits: {why}")
        finding = error if facts.settings.initial_load and facts.is_first_time else warning
        if table.relation_id in server_facts.unreadable:
            grants = f"GRANT USAGE ON SCHEMA {sql.name(table.name[0])} TO {role}; "
            grants += f"GRANT SELECT ON {sql.name(*table.name)} TO {role}"
            yield finding(
                Code.PRIVILEGE_MISSING, f"{name} cannot be loaded: role {role} may not read it", grants
            )
        elif table.relation_id in server_facts.row_secured and not server_facts.bypasses_row_security:
            message = f"{name} cannot be loaded: row-level security would hide rows that the stream sends"
            yield finding(Code.PRIVILEGE_MISSING, message, f"ALTER ROLE {role} BYPASSRLS")


def _nearest(name: str, known: list[str]) -> str:
    by_folded = {candidate.lower().replace('"', ""): candidate for candidate in known}
    found = get_close_matches(name.lower().replace('"', ""), by_folded, 1, cutoff=0.85)
    return f" (did you mean {by_folded[found[0]]}?)" if found else ""
