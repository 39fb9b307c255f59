"""Binds the WHERE and FILTER clauses of a table's TABLE statements to one of its layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

from yb_extract.errors import Code, YbxError
from yb_extract.extract.schema.column_matching import key_attnums
from yb_extract.mapping.row_rules import RowRules
from yb_extract.mapping.table_mapping import TableMapping
from yb_extract.model.layout import Column, Layout, display_name
from yb_extract.postgres import sql
from yb_extract.postgres.dialects import Dialect

_TEXT, _VARCHAR = 25, 1043
_IN_A_MAP = "filter in the Replicat's MAP"


def alias_key(listed: str) -> str:
    """Return the name under which a filter's column has its aliases. Those of column lists stay apart."""
    return f"\n{listed}"


@dataclass(frozen=True)
class RowFilter:
    """All the filters of one table. A row is captured only if it passes each."""

    rules: RowRules
    aliases: Mapping[str, set[str]]

    def names(self, listed: str) -> set[str]:
        """Return every name that the column has had."""
        return {listed, *self.aliases.get(alias_key(listed), ())}

    def _candidates(self, source: Layout) -> dict[str, list[Column]]:
        listed = sorted(self.rules.columns)
        return {name: [c for c in source.columns if c.name in self.names(name)] for name in listed}

    def attnums(self, source: Layout) -> set[int | None]:
        """Return the numbers of the columns that it may read."""
        return {column.attnum for found in self._candidates(source).values() for column in found}

    def digest(self, source: Layout) -> str:
        """Return a text that changes when other rows may pass: with the clauses, or the columns they mean."""
        meant = [
            [(c.attnum, _TEXT if c.type_oid == _VARCHAR else c.type_oid) for c in found]
            for found in self._candidates(source).values()
        ]
        meant += [[(attnum, 0) for attnum in key_attnums(source)]] * self.rules.may_hash_key
        return sha256(f"{self.rules} {meant}".encode()).hexdigest()[:16]

    def mapping(self, source: Layout) -> TableMapping:
        """Compile the filters for rows of this layout, or raise if they do not fit it."""
        candidates = self._candidates(source)
        for listed, found in candidates.items():
            if found[1:]:
                either = " or ".join(display_name(column.name) for column in found)
                message = f"after a rename, {display_name(listed)} in its filter may mean {either}"
                raise YbxError(Code.MAPPING_INVALID, message, "use a name that only one column has had")
        renames = {listed: found[0].name for listed, found in candidates.items() if found}
        return TableMapping(source, rules=self.rules, renames=renames)

    def require_decidable(self, source: Layout, dialect: Dialect) -> None:
        """Raise unless each change shows whether its row passed before, and whether it passes now."""
        mapping = self.mapping(source)
        if mapping.selects_events or mapping.uses:
            message = "its filter depends on more than the row, so a load could not apply it"
            raise YbxError(Code.MAPPING_INVALID, message, _IN_A_MAP)
        has_old_rows = source.replica_identity == "f" and dialect.has_reliable_old_tuples
        if not has_old_rows and (unsent := sorted(mapping.filter_reads.difference(source.key))):
            message = f"its filter reads {display_name(unsent[0])}, whose old values the server does not send"
            fix = f"ALTER TABLE {sql.name(*source.qualified_name)} REPLICA IDENTITY FULL"
            fix = fix if dialect.has_reliable_old_tuples else "use only the primary key"
            raise YbxError(Code.MAPPING_INVALID, message, f"{fix}, or {_IN_A_MAP}")
