"""What a connection adds to its scripts."""

import pytest

from yb_extract.postgres.session_settings import SessionSettings, names_a_table


def sent(script, path="public"):
    settings = SessionSettings.of(["f", path, "UTC", "read committed", "off", "t"])
    return settings.wrap(script, is_first=True, reads_tables=True)[0].split(b";", 1)


@pytest.mark.parametrize(
    "script",
    [
        b"CREATE INDEX i ON public.t ((a OPERATOR(public.||) b), (||/ c), public.concat(d))",
        b"""SELECT 'it''s || count(', "max("" || " FROM unnest('{")"}'::text[], '{}'::text[])""",
    ],
)
def test_users_operators_names_and_values_are_sent_as_they_are(script):
    assert sent(script)[1] == script


def test_the_usual_path_keeps_its_schemas_and_never_hides_the_catalog():
    setting, _ = sent(b"SELECT", '"$user", App, "a, ""b\'", pg_catalog')
    assert setting == b"""SET LOCAL search_path = '$user', 'app', 'a, "b'''"""


def test_a_name_in_a_literal_does_not_make_a_catalog_query_read_a_table():
    assert not names_a_table("""SELECT to_regclass('"a"."b"')""")
    assert names_a_table("""SELECT 1 FROM "it's"."b" LIMIT 1""")
