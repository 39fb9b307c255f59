"""What MASK refuses, how it fails closed, and what a target gets."""

import pytest

from tests.support.leaks import is_on_disk
from tests.support.masks import KEYED, OTHER_KEY, expected_rows

pytestmark = pytest.mark.usefixtures("mask_key")


def test_masks_that_would_break_a_table_are_refused_together(pg_extract, postgres):
    refused = {
        "keyed (v text PRIMARY KEY)": ("LAST 4", "it is in the key"),
        "uniq (id int PRIMARY KEY, v text UNIQUE)": ("'x'", "a unique index has it"),
        "lowered (id int PRIMARY KEY, v text)": ("LAST 4", "a unique index has it"),
        "required (id int PRIMARY KEY, v text NOT NULL)": ("NULL", "it is NOT NULL"),
        "short (id int PRIMARY KEY, v varchar(9))": ("HASH", "a hash has 32 characters"),
        "checked (id int PRIMARY KEY, v address)": ("HASH", "its type public.address is a domain"),
        "parted (v text PRIMARY KEY) PARTITION BY LIST (v)": ("HASH", "it chooses the partition"),
    }
    postgres.sql(
        "CREATE DOMAIN address AS text CHECK (VALUE LIKE '%@%')",
        *(f"CREATE TABLE {table}" for table in refused),
        "CREATE UNIQUE INDEX ON lowered (lower(v))",
        "CREATE TABLE part PARTITION OF parted FOR VALUES IN ('hunter')",
        "CREATE TABLE fine (id int PRIMARY KEY, v text UNIQUE)",
    )
    lines = [f"TABLE public.{table.split()[0]}, MASK (v = {mask});" for table, (mask, _) in refused.items()]
    pg_extract.configure("\n".join([KEYED, *lines, "TABLE public.fine, MASK (v = NULL);"]))
    output = pg_extract.run("check", expect=1).output
    for table, (mask, why) in refused.items():
        name = table.split()[0].replace("parted", "part")
        assert f"public.{name} cannot be captured: v cannot have the mask {mask}: {why}" in output
    assert "public.fine, masking v" in output
    pg_extract.run("register", expect=3)
    assert not postgres.slots()


def test_the_key_comes_only_from_outside_the_file(pg_extract, postgres, monkeypatch):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY)")
    table = "TABLE public.t, MASK (id = HASH);"
    for lines, complaint in {
        table: "HASH needs a key",
        f"MASKKEY {OTHER_KEY}\n{table}": "keep the key itself out of this file",
        f"SETENV (MASK_KEY = {OTHER_KEY})\n{KEYED}\n{table}": "SETENV",
        f"{KEYED}\nTABLE public.t, MASK (id = HASHED);": "expected HASH, LAST n, NULL or a constant",
        f"{KEYED}\nTABLE public.t, MASK (id = HASH, ID = NULL);": "MASK has id twice",
    }.items():
        output = pg_extract.configure(lines).run("check", "--offline", expect=2).output
        assert complaint in output
        assert OTHER_KEY not in output
    monkeypatch.delenv("MASK_KEY")
    assert "MASK_KEY is not set" in pg_extract.configure(f"{KEYED}\n{table}").run("register", expect=3).output
    assert not postgres.slots()


def test_a_table_waits_while_its_mask_is_in_doubt(pg_extract, postgres):
    tables = "misspelt", "retyped", "indexed"
    postgres.sql(
        *(f"CREATE TABLE {table} (id int PRIMARY KEY, {table}_card text)" for table in tables),
        'CREATE TABLE events (id int PRIMARY KEY, "Token" text) PARTITION BY RANGE (id)',
        "CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10)",
    )
    lines = "\n".join(f"TABLE *.{table}, MASK ({table}_card = LAST 1);" for table in tables)
    lines += "\nTABLE public.*;\nTABLE public.events, MASK (token = 'x');"
    pg_extract.register(lines).catch_up()
    postgres.sql(
        "INSERT INTO misspelt VALUES (1, 'hunter')",
        "ALTER TABLE retyped ALTER retyped_card TYPE jsonb USING NULL",
        """INSERT INTO retyped VALUES (1, '"hunter"')""",
        "CREATE UNIQUE INDEX ON indexed (indexed_card)",
        "CREATE TABLE late PARTITION OF events FOR VALUES FROM (10) TO (20)",
        "INSERT INTO events VALUES (1, 'hunter'), (11, 'hunter')",
        "ALTER TABLE events DETACH PARTITION early",
        'ALTER TABLE early RENAME "Token" TO kept',
        "ALTER TABLE early RENAME TO earlier",
        "INSERT INTO earlier VALUES (2, 'hunter')",
    )
    pg_extract.configure(lines.replace("misspelt_card", "mispelt_card")).catch_up(expect=3)
    copies = pg_extract.copies()
    assert {name for (_, name), copy in copies.items() if copy.state == "live"} == {"earlier", "late"}
    assert copies["public", "earlier"].rows() == [{"id": "1", "kept": "x"}, {"id": "2", "kept": "x"}]
    reasons = {gap.layout.table: gap.reason for gap in pg_extract.records("gap")}
    assert "mispelt_card" in reasons["misspelt"]
    assert "LAST takes text" in reasons["retyped"]
    assert "a unique index has it" in reasons["indexed"]

    pg_extract.configure(lines).catch_up(expect=3)
    assert pg_extract.copies()["public", "misspelt"].rows() == [{"id": "1", "misspelt_card": "*****r"}]
    assert not is_on_disk("hunter", pg_extract.home)


def test_a_running_twin_follows_an_added_mask_a_changed_key_and_a_removed_mask(pg_replicat, monkeypatch):
    extract, source, target = pg_replicat.extract, pg_replicat.source, pg_replicat.target

    def assert_masked(**options):
        for table in ("users", "orders"):
            assert target.rows(table) == expected_rows(
                source, extract.copies()["public", table].layout, **options
            )
        assert target.value("SELECT count(*) FROM orders JOIN users ON users.id = buyer") == 40

    def target_values():
        dumps = "query_to_xml(format('TABLE %I.%I', schemaname, tablename), false, false, '')::text"
        ours = "schemaname IN ('public', 'yb_extract')"
        return target.value(f"SELECT string_agg({dumps}, '') FROM pg_tables WHERE {ours}")

    def constraints():
        return target.value(
            "SELECT string_agg(conname, ' ' ORDER BY conname) FROM pg_constraint"
            " WHERE connamespace = 'public'::regnamespace"
        )

    source.sql(
        """CREATE TABLE users (id int PRIMARY KEY, email text NOT NULL UNIQUE CHECK (email LIKE '%@%'),
               host text GENERATED ALWAYS AS (split_part(email, '@', 2)) STORED)""",
        "CREATE TABLE orders (id int PRIMARY KEY, buyer bigint REFERENCES users, card text)",
        "INSERT INTO users SELECT 90000 + n, n || '@hunter.example' FROM generate_series(1, 20) n",
        "INSERT INTO orders SELECT n, 90001 + n % 20, 'hunter-1234' FROM generate_series(1, 40) n",
    )
    clear = "INITIALLOAD\nTABLE public.*;"
    extract.register(clear)
    pg_replicat.configure("DDL INCLUDE ALL").sync()
    assert "hunter" in target_values()
    assert "users_email_check" in constraints()

    extract.configure(
        f"{clear}\n{KEYED}\nTABLE public.users, MASK (id = HASH, email = HASH);\n"
        "TABLE public.orders, MASK (buyer = HASH, card = LAST 4);"
    )
    pg_replicat.sync()
    assert "hunter" not in target_values()
    assert constraints() == "orders_buyer_fkey orders_pkey users_email_key users_pkey"
    target.sql("ALTER TABLE users DROP IF EXISTS host")
    assert_masked()

    monkeypatch.setenv("MASK_KEY", OTHER_KEY)
    source.sql("UPDATE orders SET buyer = 90001 WHERE id = 1")
    pg_replicat.sync()
    assert [gap.reason for gap in extract.records("gap")][-2:] == ["MASKKEY changed"] * 2
    assert_masked(key=OTHER_KEY)

    source.sql("UPDATE orders SET buyer = 90002 WHERE id = 1")
    extract.configure(clear)
    pg_replicat.sync()
    pg_replicat.assert_equal("users", "orders")
    assert "users_email_check" in constraints()


def test_a_table_without_a_key_is_masked_and_filtered_and_a_half_hashed_join_is_named(pg_extract, postgres):
    postgres.sql(
        "CREATE TABLE users (email text PRIMARY KEY)",
        "CREATE TABLE visits (n int, visitor text REFERENCES users)",
        "ALTER TABLE visits REPLICA IDENTITY FULL",
        "INSERT INTO users VALUES ('hunter')",
        "INSERT INTO visits SELECT n, 'hunter' FROM generate_series(1, 500) n",
    )
    lines = f"{KEYED}\nINITIALLOAD\nLOADOPTIONS CHUNKKILOBYTES 1\nTABLE public.users, MASK (email = HASH);\n"
    warning = (
        "public.users.email is hashed, but a foreign key puts the same values into public.visits.visitor"
    )
    assert warning in pg_extract.configure(f"{lines}TABLE public.visits;").run("check").output
    pg_extract.configure(f"{lines}TABLE public.visits, MASK (visitor = HASH), WHERE (n > 400);")
    assert "foreign key" not in pg_extract.run("register").output
    pg_extract.catch_up()
    postgres.sql("UPDATE visits SET n = 801 - n WHERE n IN (400, 402)", "DELETE FROM visits WHERE n = 500")
    pg_extract.catch_up()
    copy = pg_extract.copies()["public", "visits"]
    assert copy.rows() == expected_rows(postgres, copy.layout, where="n > 400")
    assert not is_on_disk("hunter", pg_extract.home)


def test_the_backlog_of_a_hash_that_is_removed_with_its_key_arrives_hashed(pg_extract, postgres, mask_key):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, email text)")
    pg_extract.register(f"{KEYED}\nTABLE public.t, MASK (email = HASH);").catch_up()
    postgres.sql("INSERT INTO t VALUES (1, 'erased'), (2, 'kept')", "DELETE FROM t WHERE id = 1")
    pg_extract.configure("TABLE public.t;").catch_up()
    assert [len(record.after["email"]) for record in pg_extract.records("insert")] == [32, 32]
    assert len(pg_extract.records("delete")) == 1
    pg_extract.assert_equal("t")


@pytest.mark.parametrize("option", ["COLSEXCEPT (s)", "MASK (s = NULL)"])
def test_a_column_that_replaces_a_hidden_one_is_hidden_under_its_first_name(pg_extract, postgres, option):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, s text); INSERT INTO t VALUES (1, 'hunter')")
    pg_extract.register(f"INITIALLOAD\nTABLE public.t, {option};").catch_up()
    postgres.sql(
        "ALTER TABLE t ADD n text; UPDATE t SET n = s; ALTER TABLE t DROP s; ALTER TABLE t RENAME n TO s"
    )
    pg_extract.catch_up()
    assert [record.after.get("n") for record in pg_extract.records("update")] == [None]
    assert not is_on_disk("hunter", pg_extract.home)
