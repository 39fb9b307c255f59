"""Names that need quoting, and values that Python, JSON or COPY would mangle."""

AWKWARD_TABLE = '"Sales-EU"."Order.Lines"'
HOSTILE_DEFAULTS = (
    "DateStyle = 'SQL, DMY'",
    "IntervalStyle = 'sql_standard'",
    "bytea_output = 'escape'",
    "extra_float_digits = -3",
    "TimeZone = 'Asia/Kolkata'",
    "standard_conforming_strings = off",
)


def create_awkward_values(source):
    source.sql(
        'CREATE SCHEMA "Sales-EU"',
        "CREATE TYPE mood AS ENUM ('ok', 'it''s bad')",
        f"""CREATE TABLE {AWKWARD_TABLE} ("select" int PRIMARY KEY, "a""b" text, "50%s" text[], "größe" mood,
            n numeric, f float8, ts timestamptz, d date, t time, i interval, b bytea, j jsonb, c char(4),
            y bool)""",
    )


def insert_awkward_values(source):
    source.sql(
        rf"""INSERT INTO {AWKWARD_TABLE} VALUES
        (1, E'tab\t nl\n cr\r bs\\ \\N \b\f\013', '{{"a,b",NULL}}', 'it''s bad', 'NaN', 'Infinity',
         'infinity', '-infinity', '24:00', NULL, '', '{{"k": "ü"}}', 'ab', true),
        (2, '', '{{}}', 'ok', 123456789012345678901234567890.10, '-0', '0044-03-15 12:00+00 BC',
         '15000-01-01', '00:00', NULL, NULL, 'null', '', false),
        (3, E'\\.', NULL, NULL, 0.00, 'NaN', '-infinity', '0001-01-01 BC',
         NULL, NULL, NULL, NULL, NULL, NULL),
        (4, '😀', NULL, NULL, NULL, 0.1::float8 + 0.2, '2024-02-03 10:00+00', '2024-02-03', NULL,
         '-1 day -2 hours', decode('00ff5c', 'hex'), NULL, NULL, NULL)"""
    )
