"""Builds queries that fail if the target would store a different value from the source's."""

from collections.abc import Iterator, Mapping, Sequence

from yb_extract.model.row_batch import RowBatch
from yb_extract.model.row_codec import RAW_NOT_SENT
from yb_extract.postgres import sql
from yb_extract.targets.postgres.apply.conversion import refusal
from yb_extract.targets.postgres.apply.destination import Destination, TargetField
from yb_extract.targets.postgres.apply.values import images, overlay, unnest
from yb_extract.targets.postgres.target_table import TargetTable


def value_checks(destination: Destination, batches: Sequence[RowBatch]) -> Iterator[bytes]:
    """Yield the checks to run before the rows are written. Most tables need none."""
    checked = [field for field in destination.fields if field.is_checked]
    if not (checked or destination.computed):
        return
    pairs = [(before, after) for _, before, after in images(batches)]
    for field in checked:
        rows = [after for _, after in pairs if after]
        if field in (destination.key or destination.fields):  # rounded, it could find another row
            rows += [before for before, _ in pairs if before]
        if values := {row[field.place] for row in rows} - {RAW_NOT_SENT}:
            count = f"SELECT count({field.checked('v.c')})".encode()
            yield b"%b FROM %b AS v(c)" % (count, unnest([values]))
    new_rows = (overlay(before, after) if before else after for before, after in pairs if after)
    if destination.computed and (whole := [row for row in new_rows if RAW_NOT_SENT not in row]):
        fields = [*destination.fields, *destination.computed]
        texts = {field: f"v.c{field.place}" for field in fields}
        names = ", ".join(f"c{field.place}" for field in fields)
        query = computed_check(destination.table, destination.computed, texts, f"\0 AS v({names})")
        columns = ([row[field.place] for row in whole] for field in fields)
        yield query.encode().replace(b"\0", unnest(columns))


def computed_check(
    table: TargetTable,
    computed: Sequence[TargetField],
    texts: Mapping[TargetField, str],
    rows: str,
    *,
    has_old_row: bool = False,
) -> str:
    """Build the check of generated columns, from the source's `texts` or else from the old row `t`."""
    values = {field.column.attnum: field.cast(text) for field, text in texts.items()}
    columns = ", ".join(
        f"{values.get(column.attnum, f't.{name}' if has_old_row else 'NULL')}::{column.type_name} AS {name}"
        for column in table.columns
        for name in [sql.name(column.name)]
    )
    cases = " ".join(
        f"""WHEN {field.column.comparable(f"({field.column.expression})::{field.column.type_name}")}::text
                IS DISTINCT FROM {field.column.comparable(field.name)}::text
            THEN {refusal(field.column.attnum, f"{field.name}::text")}"""
        for field in computed
    )
    return f"SELECT count(CASE {cases} END) FROM (SELECT {columns} FROM {rows}) AS new_row"
