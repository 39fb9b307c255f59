"""Builds the statements that apply changes to a table whose rows are matched by a key."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from yb_extract.model.row_batch import RowBatch
from yb_extract.model.row_codec import RAW_NOT_SENT, RAW_NULL, RawRow
from yb_extract.targets.postgres.apply.compaction import NetEffect, RawKey, keyed_effects
from yb_extract.targets.postgres.apply.destination import CollisionMode, TargetField
from yb_extract.targets.postgres.apply.row_checksum import hash_by_server
from yb_extract.targets.postgres.apply.statements import VALUES, ApplyStatement, TableStatements, same_text
from yb_extract.targets.postgres.apply.value_checks import computed_check


class KeyedStatements(TableStatements):
    """Turns each net effect into a few set-based statements."""

    def _changes(self, batches: Sequence[RowBatch]) -> Iterator[ApplyStatement]:
        for effect in keyed_effects(batches, [field.place for field in self._key]):
            yield from self._apply(effect)

    def _apply(self, effect: NetEffect) -> Iterator[ApplyStatement]:
        if self._mode == CollisionMode.LOADING and self._destination.summed:
            yield from self._apply_in_load(effect)
            return
        yield from self._free_keys(effect.absent)
        yield from self._free_keys(list(map(self._key_of, effect.moves.values())), effect.moves)
        yield from self._sum_keys([*effect.deletes, *effect.moves], -1)
        if self._destination.reusable and effect.inserts:
            yield from self._write(replace(effect, inserts={}))
            yield from self._free_keys(effect.inserts)
            yield from self._write(NetEffect(inserts=effect.inserts))
        else:
            yield from self._write(effect)
        yield from self._sum_rows(effect.moves.values(), 1)
        yield from self._sum_inserted(effect.inserts)

    def _apply_in_load(self, effect: NetEffect) -> Iterator[ApplyStatement]:
        """Apply changes to a table that may lack their rows yet, and sum only the keys that come and go."""
        arrived = set(map(self._key_of, effect.moves.values()))
        yield from self._sum_found({*effect.deletes, *effect.absent, *effect.moves, *arrived}, -1)
        yield from self._write(replace(effect, inserts={}))
        yield from self._sum_found(arrived, 1)
        if effect.inserts:
            keeps_rows = self._destination.has_own_columns
            yield from self._sum_found(effect.inserts, -1, deletes=not keeps_rows)
            yield from self._upsert(effect.inserts) if keeps_rows else [self._insert(effect.inserts.values())]
        yield from self._sum_inserted(effect.inserts)

    def _key_of(self, row: RawRow) -> RawKey:
        return tuple(row[field.place] for field in self._key)

    def _write(self, effect: NetEffect) -> Iterator[ApplyStatement]:
        if effect.deletes:
            yield self._delete(effect.deletes, len(effect.deletes))
        if effect.absent:
            yield self._require_absent(effect.absent)
        if effect.moves:
            yield from self._move(effect.moves)
        yield from self._update(effect.updates, is_move=False)
        if effect.inserts and self._mode != CollisionMode.STRICT and self._destination.has_own_columns:
            yield from self._upsert(effect.inserts)
        elif effect.inserts:
            if not self._destination.refuses_duplicates:
                yield self._require_absent(effect.inserts)
            yield self._insert(effect.inserts.values())

    def _free_keys(self, keys: Collection[RawKey], old: Collection[RawKey] = ()) -> Iterator[ApplyStatement]:
        """Remove the rows that were kept after their delete, since their keys are in use again.

        `old` has the key that each row moves from. One that only changes its spelling is not in its own way.
        """
        if not (keys and (reusable := self._destination.reusable)):
            return
        more = self._keys(old, "o") if old else {}
        reusable += f" AND ({self._match(old, 'o')}) IS NOT TRUE" if old else ""
        yield from self._sum_found(keys, -1, only=reusable, more=more)
        text = (
            f"DELETE FROM {self._table.only_name} t USING {VALUES} WHERE {self._match(keys)} AND {reusable}"
        )
        statement = self._statement(text, self._keys(keys) | more, 0, "any", growth=-1)
        statement.resolves_collisions = False
        yield statement

    def _sum_inserted(self, keys: Collection[RawKey]) -> Iterator[ApplyStatement]:
        may_be_skipped = self._table.has_replica_triggers
        return self._sum_found(keys, 1) if may_be_skipped else self._sum_keys(keys, 1)

    def _sum_found(
        self,
        keys: Collection[RawKey],
        sign: int,
        deletes: bool = False,
        only: str = "",
        more: dict[str, list[bytes]] | None = None,
    ) -> Iterator[ApplyStatement]:
        """Like `_sum_keys`, for those of the keys that the table has. `deletes` also deletes their rows.

        `only` is a further condition, which may use `more` columns of values.
        """
        fields, table = self._destination.summed, f"{self._table.only_name} t"
        if not (keys and fields):
            return
        columns = self._keys(keys) | (more or {})
        match = self._match_replaced(keys) + f" AND {only}" * bool(only)
        if self._destination.sums_by_server:
            hashed = hash_by_server(field.own_comparable for field in fields)
        else:
            hashed, columns["hash"] = "v.hash::bigint", [b"%d" % one for one in self._hashes(keys)]
        is_one_statement = deletes and not self._table.has_replica_triggers  # a rule may allow no RETURNING
        text = f"SELECT {sign} * sum({hashed}) FROM {VALUES}, {table} WHERE {match}"
        if is_one_statement:
            text = f"""WITH gone AS (DELETE FROM {table} USING {VALUES} WHERE {match}
                                     RETURNING {hashed} AS h)
                       SELECT {sign} * sum(h) OVER () FROM gone"""
        statement = self._statement(text, columns, 0, "any", growth=-is_one_statement)
        statement.returns_key_sum, statement.resolves_collisions = True, False
        yield statement
        if deletes and not is_one_statement:
            yield self._delete(keys, 0)

    def _upsert(self, rows: dict[RawKey, RawRow]) -> Iterator[ApplyStatement]:
        """Update the rows that exist and insert the others, so that the target's own columns keep values."""
        fields, match = self._destination.fields, self._match_replaced(rows)
        # The key is written too, because its spelling may differ.
        changed = [f for f in fields if f not in self._key or not f.column.is_always_identity]
        columns = self._keys(rows) | self._columns(fields, rows.values())
        yield self._statement(self._update_text(changed, match), columns, 0)
        yield self._insert_missing(match, columns, len(rows))

    def _insert_missing(self, match: str, columns: dict[str, list[bytes]], expected: int) -> ApplyStatement:
        is_missing = f"NOT EXISTS (SELECT FROM {self._table.only_name} t WHERE {match})"
        text = f"{self._insert_values()} WHERE {is_missing}"
        return self._statement(text, columns, expected, "any", growth=1)

    def _delete(self, keys: Collection[RawKey], expected: int) -> ApplyStatement:
        """Build a DELETE by key. If `expected` is 0, it removes rows that inserts are about to replace."""
        match = self._match(keys) if expected else self._match_replaced(keys)
        text = f"DELETE FROM {self._table.only_name} t USING {VALUES} WHERE {match}"
        text = self._once_each(text) if expected else text
        return self._statement(text, self._keys(keys), expected, growth=-1)

    def _require_absent(self, keys: Collection[RawKey]) -> ApplyStatement:
        if self._mode != CollisionMode.STRICT:
            return self._delete(keys, 0)
        text = f"SELECT FROM {VALUES}, {self._table.only_name} t WHERE {self._match(keys)}"
        return self._statement(text, self._keys(keys), 0)

    def _move(self, moves: dict[RawKey, RawRow]) -> Iterator[ApplyStatement]:
        arrived = {self._key_of(row): row for row in moves.values()}
        if not self._destination.refuses_duplicates:
            # A key that only changes its spelling, as citext's can, is not in its own way.
            both = self._keys(arrived, "k") | self._keys(moves, "o")
            is_old = self._match(moves, "o")
            in_the_way = f"{self._match(arrived)} AND ({is_old}) IS NOT TRUE"
            text = f"SELECT FROM {VALUES}, {self._table.only_name} t WHERE {in_the_way}"
            if self._mode != CollisionMode.STRICT:
                is_moving = f"EXISTS (SELECT FROM {self._table.only_name} t WHERE {is_old})"
                # Nor is a row that is about to leave. Here `v` is all the moves.
                stays = f"NOT EXISTS (SELECT FROM {VALUES} WHERE {is_old})"
                text = f"""DELETE FROM {self._table.only_name} t USING {VALUES}
                           WHERE {in_the_way} AND {is_moving} AND {stays}"""
            yield self._statement(text, both, 0, growth=-1)
        yield from self._update(moves, is_move=True)
        if self._mode == CollisionMode.RESOLVING:  # the row may have moved already, or never have been there
            for statement in self._update(arrived, is_move=False):
                statement.tolerance = "any"
                yield statement

    def _update(self, updates: dict[RawKey, RawRow], *, is_move: bool) -> Iterator[ApplyStatement]:
        by_unsent: defaultdict[tuple[bool, ...], dict[RawKey, RawRow]] = defaultdict(dict)
        for key, row in updates.items():
            unsent = tuple([value is RAW_NOT_SENT for value in row]) if RAW_NOT_SENT in row else ()
            by_unsent[unsent][key] = row
        for unsent, rows in by_unsent.items():
            sent = [field for field in self._destination.fields if not (unsent and unsent[field.place])]
            changed = [field for field in sent if is_move or field not in self._key]
            columns = self._keys(rows) | self._columns(changed, rows.values())
            match = self._match_living(rows)
            update = self._statement(self._update_text(changed, match), columns, len(rows))
            has_all_fields = sent == self._destination.fields
            if self._mode == CollisionMode.RESOLVING and not has_all_fields:
                update.tolerance = "unresolved"
            if unsent and self._destination.computed:
                yield self._check_computed(rows, unsent)
            yield update
            if self._mode == CollisionMode.RESOLVING and has_all_fields and not is_move:
                yield self._insert_missing(match, columns | self._columns(sent, rows.values()), 0)

    def _check_computed(self, rows: dict[RawKey, RawRow], unsent: tuple[bool, ...]) -> ApplyStatement:
        """Check generated columns for partial updates, whose other values only the table has."""
        destination = self._destination
        sent = [field for field in (*destination.fields, *destination.computed) if not unsent[field.place]]
        query = computed_check(
            self._table,
            destination.computed,
            {field: f"v.c{field.place}" for field in sent},
            f"{VALUES}, {self._table.only_name} t WHERE {self._match(rows)}",
            has_old_row=True,
        )
        return self._statement(query, self._keys(rows) | self._columns(sent, rows.values()), 1, "any")

    def _update_text(self, changed: list[TargetField], match: str) -> str:
        table = self._table
        casts = {field.name: field.cast(f"v.c{field.place}") for field in changed}
        if not changed:
            return f"SELECT FROM {VALUES}, {table.only_name} t WHERE {match} GROUP BY v.n HAVING count(*) = 1"
        if not any(field.column.is_always_identity for field in changed):
            assignments = ", ".join(f"{name} = {cast}" for name, cast in casts.items())
            return self._once_each(
                f"UPDATE {table.only_name} t SET {assignments} FROM {VALUES} WHERE {match}"
            )
        # No UPDATE may set an identity column. So the rows all leave, and only then does the first come back.
        names = table.stored_names
        kept = ", ".join(f"{casts.get(name, f't.{name}')} AS c{number}" for number, name in enumerate(names))
        return f"""WITH gone AS (DELETE FROM {table.only_name} t USING {VALUES} WHERE {match}
                                 RETURNING {kept})
                   {table.insert_into(names)} SELECT * FROM gone WHERE (SELECT count(*) FROM gone) > 0"""

    def _once_each(self, text: str) -> str:
        """Make a statement count the keys that matched exactly one row.

        Without a unique index, a key that finds two rows could otherwise make up for one that finds none.
        """
        if self._destination.is_key_unique:
            return text
        return f"WITH done AS ({text} RETURNING v.n) SELECT FROM done GROUP BY n HAVING count(*) = 1"

    def _match(self, keys: Collection[RawKey], prefix: str = "k") -> str:
        """Build the condition that a row of `t` has the key in `v`.

        KEYCOLS may be NULL. Allowing for that hampers the planner, so it is done only when one of these keys
        has a NULL.
        """
        may_be_null = not all(f.column.not_null for f in self._key) and any(RAW_NULL in key for key in keys)
        return " AND ".join(
            f"({field.equals(value)} OR t.{field.name} IS NULL AND {value} IS NULL)"
            if may_be_null
            else field.equals(value)
            for number, field in enumerate(self._key)
            for value in [f"v.{prefix}{number}"]
        )

    def _match_living(self, keys: Collection[RawKey]) -> str:
        """Like `_match`, but without the rows that SOFTDELETE kept. After a new key they may share one."""
        marker = None if self._destination.is_key_unique else self._destination.soft_delete
        return self._match(keys) + (f" AND t.{marker.name} IS NULL" if marker else "")

    def _match_replaced(self, keys: Collection[RawKey]) -> str:
        """Build the condition for the rows that new rows with these keys replace.

        In a load the key's text must match too, since a key that only compares equal belongs to another
        source row.
        """
        is_same = same_text({f"v.k{number}": field for number, field in enumerate(self._key)})
        return self._match(keys) + f" AND {is_same}" * (self._mode == CollisionMode.LOADING)
