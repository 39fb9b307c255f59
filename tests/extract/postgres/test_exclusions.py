"""What the parameter file leaves out stays out, whatever happens to the table."""

from contextlib import closing

import pytest

from tests.support.leaks import is_on_disk
from tests.support.replicat import Replicat
from tests.support.servers import fresh_database
from tests.support.sources import Source

SECRETS = "(id int PRIMARY KEY, token text)"
PEOPLE = "(id int PRIMARY KEY, ssn text, name text)"
PUBLICATIONS = pytest.mark.parametrize("publication", ["", "PUBLICATION everything"], ids=["ours", "all"])


def register(extract, publication, lines):
    if publication:
        extract.source.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    return extract.register(f"{publication}\nINITIALLOAD\n{lines}")


def states(extract):
    return {table["table"]: table["state"] for table in extract.info()["tables"]}


def reason(extract, table):
    return next(shown["reason"] for shown in extract.info()["tables"] if shown["table"] == table)


def live_columns(extract):
    copies = extract.copies().items()
    return {name: " ".join(copy.layout.column_names) for (_, name), copy in copies if copy.state == "live"}


def cleared(extract, table):
    layouts = [record.layout for record in extract.records("layout", table=table)]
    return [change.column for layout in layouts for change in layout.changes if change.is_excluded]


@PUBLICATIONS
def test_an_exclusion_follows_its_table(pg_extract, postgres, publication):
    extract = pg_extract
    postgres.sql(
        "CREATE SCHEMA vault; CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'plain')",
        *(
            f"CREATE TABLE {name} {SECRETS}"
            for name in ("secrets", "swapped", "brief", "vault.moved", "base")
        ),
        "CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (base)",
        f"CREATE TABLE parts {SECRETS} PARTITION BY LIST (id)",
        "CREATE TABLE p1 PARTITION OF parts FOR VALUES IN (1, 2)",
        "CREATE TABLE joiner (LIKE parts INCLUDING ALL, extra int); CREATE TABLE kept (id int PRIMARY KEY)",
    )
    excluded = "".join(f"TABLEEXCLUDE public.{n}\n" for n in ("secrets", "swapped", "brief", "base", "parts"))
    register(extract, publication, f"TABLE *.*;\nSCHEMAEXCLUDE vault\n{excluded}")
    postgres.sql(
        "ALTER TABLE secrets RENAME TO v1; ALTER TABLE vault.moved SET SCHEMA public",
        "ALTER TABLE t RENAME TO x; ALTER TABLE swapped RENAME TO t; ALTER TABLE x RENAME TO swapped",
        "ALTER TABLE parts DETACH PARTITION p1; ALTER TABLE brief RENAME TO a_moment",
        "CREATE TABLE p3 PARTITION OF parts FOR VALUES IN (3); INSERT INTO parts VALUES (3, 'hunter2')",
        "ALTER TABLE joiner DROP extra; ALTER TABLE parts ATTACH PARTITION joiner FOR VALUES IN (4)",
        "INSERT INTO parts VALUES (4, 'hunter2')",
        'CREATE TABLE twin (LIKE base INCLUDING ALL); CREATE TABLE "Base" (id int PRIMARY KEY, w text)',
        *(
            f"INSERT INTO {name} VALUES (1, 'hunter2')"
            for name in ("v1", "moved", "t", "p1", "a_moment", "heir", "twin", '"Base"')
        ),
        "DROP TABLE p3; ALTER TABLE a_moment RENAME TO brief",
        "CREATE TABLE fresh (id int PRIMARY KEY, v text); INSERT INTO fresh VALUES (1, 'welcome')",
    )
    extract.catch_up(expect=3)
    postgres.sql("ALTER TABLE v1 RENAME TO v2; ALTER TABLE heir NO INHERIT base")
    postgres.sql("INSERT INTO v2 VALUES (2, 'hunter2'); INSERT INTO heir VALUES (2, 'hunter2')")
    postgres.sql(f"SELECT pg_drop_replication_slot('{postgres.slots()[0]['slot_name']}')")
    extract.run("recover", "--yes")
    extract.catch_up(expect=3)

    assert is_on_disk("welcome", extract.home)
    assert not is_on_disk("hunter2", extract.home)
    held = dict.fromkeys(("moved", "t", "twin", "Base"), "not captured")
    assert states(extract).items() >= {"kept": "live", "fresh": "live", **held}.items()
    assert "table add EXT1 public.t`" in reason(extract, "t")
    assert "may be a copy of" in reason(extract, "twin")
    shown = extract.run("check", expect=1).stdout
    assert 'error: YBX-3005 public."Base" cannot be captured: the exclusion public.base may be' in shown
    for table, former in (("v2", "secrets"), ("p1", "parts"), ("heir", "base")):
        assert f"public.{table} is not captured: the exclusion of public.{former} follows it" in shown

    extract.run("table add", "public.v2", "public.t", "public.moved")
    named = 'TABLE public.twin;\nTABLE public.heir;\nTABLE public."Base";'
    extract.configure(f"{publication}\nTABLE *.*;\n{named}\n{excluded}").catch_up()
    extract.assert_equal("v2", "t", "moved", "twin", "heir", "Base")


def test_an_exclusion_follows_its_table_under_a_running_extract(pg_extract, postgres):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY)", f"CREATE TABLE secrets {SECRETS}")
    lines = "TABLE public.*;\nTABLEEXCLUDE public.secrets\nTABLEEXCLUDE public.tmp_*"
    register(pg_extract, "PUBLICATION everything", lines).start()
    postgres.sql(
        "ALTER TABLE secrets RENAME TO v1; INSERT INTO v1 VALUES (1, 'hunter2')",
        "CREATE TABLE tmp_1 (id int PRIMARY KEY, a text); INSERT INTO tmp_1 VALUES (1, 'hunter2');"
        "ALTER TABLE tmp_1 RENAME TO out; INSERT INTO out VALUES (2, 'hunter2')",
    )
    pg_extract.wait_until(lambda: "the exclusion of public.secrets follows it" in pg_extract.log)
    pg_extract.wait_until(lambda: "it was public.tmp_1" in pg_extract.table_status("out").get("reason", ""))
    pg_extract.stop()
    assert not is_on_disk("hunter2", pg_extract.home)


def test_a_table_that_is_rotated_into_an_exclusion_is_replaced_by_its_copy(pg_extract, postgres):
    postgres.sql(f"CREATE TABLE events {SECRETS}")
    pg_extract.register("TABLE public.*;\nTABLEEXCLUDE public.*_old")
    postgres.sql(
        "INSERT INTO events VALUES (1, 'before')",
        "ALTER TABLE events RENAME TO events_old; CREATE TABLE events (LIKE events_old INCLUDING ALL)",
        "INSERT INTO events VALUES (2, 'after'); INSERT INTO events_old VALUES (3, 'hunter2')",
    )
    pg_extract.catch_up()
    pg_extract.assert_equal("events")
    assert [record.after["token"] for record in pg_extract.records("insert")] == ["before"]
    assert not is_on_disk("hunter2", pg_extract.home)


@PUBLICATIONS
def test_a_column_list_holds_for_copies_children_and_any_letter_case(pg_extract, postgres, publication):
    extract = pg_extract
    postgres.sql(
        f"CREATE SCHEMA app; CREATE TABLE u {PEOPLE}; INSERT INTO u VALUES (1, 'hunter2', 'a')",
        "CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (u); INSERT INTO heir VALUES (2, 'hunter2', 'b')",
        "CREATE TABLE app.lower (id int PRIMARY KEY, pin text)",
        'CREATE TABLE app.upper (id int PRIMARY KEY, "PIN" text)',
        "INSERT INTO app.upper VALUES (1, 'hunter2')",
        "CREATE TABLE app.keyless (id int, pin text); INSERT INTO app.keyless VALUES (1, 'hunter2')",
        "CREATE TABLE app.parts (id int PRIMARY KEY, pin text) PARTITION BY LIST (id)",
        "CREATE TABLE cards (id int PRIMARY KEY, kind text, number text)",
        "INSERT INTO cards VALUES (1, 'visa', 'hunter2')",
    )
    lines = "TABLE public.u, COLSEXCEPT (ssn);\nTABLE app.*, COLSEXCEPT (pin);\nTABLE public.*;\n"
    register(extract, publication, f"{lines}TABLE public.cards, COLS (id, kind);")
    postgres.sql(
        "CREATE TABLE u_new (LIKE u INCLUDING ALL, more int); INSERT INTO u_new SELECT * FROM u",
        "CREATE TABLE part AS SELECT id, ssn FROM u; ALTER TABLE part ADD PRIMARY KEY (id)",
        "ALTER TABLE app.keyless SET SCHEMA public; ALTER TABLE keyless RENAME pin TO code",
        "ALTER TABLE keyless ADD PRIMARY KEY (id); ALTER TABLE app.parts RENAME pin TO moved",
        "CREATE TABLE app.p1 PARTITION OF app.parts FOR VALUES IN (1)",
        "INSERT INTO app.p1 VALUES (1, 'hunter2')",
        "ALTER TABLE cards RENAME kind TO brand; ALTER TABLE cards RENAME number TO kind",
        "INSERT INTO cards VALUES (2, 'amex', 'hunter2')",
    )
    extract.catch_up()
    postgres.sql("ALTER TABLE u_new RENAME ssn TO tax; ALTER TABLE u_new RENAME TO u_next; DROP TABLE part")
    postgres.sql("INSERT INTO u_next VALUES (3, 'hunter2')", "INSERT INTO cards VALUES (3, 'x', 'hunter2')")
    extract.catch_up()

    assert not is_on_disk("hunter2", extract.home)
    assert live_columns(extract) == {
        **dict.fromkeys(("u", "heir"), "id name"),
        **dict.fromkeys(("lower", "upper", "keyless", "p1"), "id"),
        "u_next": "id name more",
        "cards": "id brand",
    }
    shown = extract.run("check").stdout
    assert "public.u_next leaves out tax: as a copy or a child it gets the list of public.u" in shown
    assert "to capture it, list number in COLS too" in shown
    released = "TABLE public.u_next;\nTABLE public.cards, COLS (id, kind, number);"
    extract.configure(f"{publication}\n{lines}{released}").catch_up()
    extract.assert_equal("u_next", "cards")


def test_partial_copies_and_backups_before_a_migration_let_nothing_out(pg_extract, postgres):
    everyday = "id int PRIMARY KEY, name text, created_at date"
    secrets = {"cards": "pan", "vault": "pin", "staff": "pay", "users": "ssn", "loans": "debt"}
    for table, column in secrets.items():
        postgres.sql(f"CREATE TABLE {table} ({everyday}, {column} text DEFAULT 'hunter2')")
        postgres.sql(f"INSERT INTO {table} VALUES (1)")
    pg_extract.register(
        "TABLEEXCLUDE public.cards\nTABLEEXCLUDE public.vault\nTABLE public.staff, COLSEXCEPT (pay);\n"
        "TABLE public.users, COLSEXCEPT (ssn);\nTABLE public.loans, COLS (id);\nTABLE public.*;"
    ).catch_up()
    copies = {
        "before_drop": ("TABLE staff", "ALTER TABLE staff DROP pay"),
        "before_rename": ("TABLE vault", "ALTER TABLE vault RENAME pin TO code; ALTER TABLE cards ADD a int"),
        "between": ("TABLE cards", "ALTER TABLE cards DROP a, DROP name, ADD b int"),
        "few_cards": ("SELECT id, pan, 1 AS batch FROM cards", ""),
        "fix": ("SELECT id, ssn, 1 AS batch FROM users", ""),
        "owed": ("SELECT id, debt, 1 AS batch FROM loans", ""),
    }
    for table, (query, then) in copies.items():
        postgres.sql(f"CREATE TABLE {table} AS {query}; ALTER TABLE {table} ADD PRIMARY KEY (id); {then}")
    postgres.sql(
        f"CREATE TABLE shops ({everyday}, city text); CREATE TABLE cards_kinds ({everyday}, fee int)"
    )
    pg_extract.catch_up()

    assert not is_on_disk("hunter2", pg_extract.home)
    assert live_columns(pg_extract) == {
        **dict.fromkeys(("staff", "users", "before_drop"), "id name created_at"),
        "loans": "id",
        "shops": "id name created_at city",
        "cards_kinds": "id name created_at fee",
    }


def test_what_a_query_made_needs_only_one_shared_column_and_a_declared_table_more(pg_extract, postgres):
    postgres.sql(
        "CREATE TABLE patients (id int PRIMARY KEY, name text, ward text, created_at date)",
        "CREATE TABLE users (id int PRIMARY KEY, notes text, city text, created_at date)",
        "INSERT INTO patients VALUES (1, 'hunter2'); INSERT INTO users VALUES (1, 'hunter2')",
    )
    lines = "TABLEEXCLUDE public.patients\nTABLE public.users, COLS (id, city);\nTABLE public.*;"
    pg_extract.register(lines)
    postgres.sql(
        "CREATE TABLE a AS SELECT id, name, 1 AS batch FROM patients; ALTER TABLE a ADD PRIMARY KEY (id)",
        "SELECT id, notes, 1 AS batch INTO b FROM users",
        "ALTER TABLE b ADD PRIMARY KEY (id)",
        "CREATE TABLE unrelated AS SELECT 1 AS id, 2 AS total; ALTER TABLE unrelated ADD PRIMARY KEY (id)",
        "CREATE TABLE shops (id serial PRIMARY KEY, name text, notes text)",
        "CREATE TABLE dumped (id int NOT NULL, name text, size int)",
        "ALTER TABLE dumped ADD PRIMARY KEY (id)",
        "CREATE TABLE invoices (id int NOT NULL, amount int, created_at date)",
        "ALTER TABLE invoices ALTER id SET DEFAULT 1, ADD PRIMARY KEY (id)",
        "CREATE TABLE views (url text, created_at date); ALTER TABLE views REPLICA IDENTITY FULL",
    )
    pg_extract.catch_up()
    assert not is_on_disk("hunter2", pg_extract.home)
    assert "may be a copy of public.patients" in reason(pg_extract, "a")
    assert live_columns(pg_extract) == {
        "users": "id city",
        "unrelated": "id total",
        "shops": "id name notes",
        "dumped": "id name size",
        "invoices": "id amount created_at",
        "views": "url created_at",
    }
    assert "may hold values that the column list of public.users leaves out" in reason(pg_extract, "b")
    pg_extract.configure(f"{lines}\nTABLE public.b, COLSEXCEPT (notes);").catch_up()
    assert live_columns(pg_extract)["b"] == "id batch"


def test_a_copy_outside_the_capture_is_remembered_when_its_original_is_gone(pg_extract, postgres):
    postgres.sql(
        f"CREATE SCHEMA attic; CREATE TABLE secrets {SECRETS}; CREATE TABLE people {PEOPLE}",
        "INSERT INTO secrets VALUES (1, 'hunter2'); INSERT INTO people VALUES (1, 'hunter2', 'a')",
    )
    pg_extract.register(
        "TABLEEXCLUDE public.secrets\nTABLE public.people, COLSEXCEPT (ssn);\nTABLE public.*;"
    )
    for copy, original in (("attic.a", "secrets"), ("attic.b", "people")):
        postgres.sql(
            f"CREATE TABLE {copy} (LIKE {original} INCLUDING ALL); INSERT INTO {copy} TABLE {original}"
        )
    postgres.sql("DROP TABLE secrets; ALTER TABLE people DROP ssn")
    assert "attic" not in pg_extract.catch_up().stderr
    postgres.sql("ALTER TABLE attic.a SET SCHEMA public; ALTER TABLE attic.b SET SCHEMA public")
    pg_extract.catch_up()
    assert not is_on_disk("hunter2", pg_extract.home)
    assert live_columns(pg_extract) == {"people": "id name", "b": "id name"}


def test_a_captured_table_that_was_a_partition_only_between_two_readings_lets_nothing_out(
    pg_extract, postgres
):
    for parent, table, columns in (("vault", "a", SECRETS), ("people", "b", PEOPLE)):
        postgres.sql(
            f"CREATE TABLE {parent} {columns} PARTITION BY LIST (id); CREATE TABLE {table} {columns}"
        )
    postgres.sql(f"CREATE TABLE altered {SECRETS}")
    lines = "TABLEEXCLUDE public.vault\nTABLE public.people, COLSEXCEPT (ssn);\nTABLE public.*;"
    pg_extract.register(lines)
    for parent, table in (("vault", "a"), ("people", "b")):
        postgres.sql(
            f"ALTER TABLE {parent} ATTACH PARTITION {table} DEFAULT",
            f"INSERT INTO {parent} VALUES (1, 'hunter2')",
            f"ALTER TABLE {parent} DETACH PARTITION {table}",
        )
    postgres.sql(
        "DROP TABLE vault; ALTER TABLE altered ALTER token SET DEFAULT ''; INSERT INTO altered VALUES (1)"
    )
    pg_extract.catch_up(expect=3)
    assert not is_on_disk("hunter2", pg_extract.home)
    assert live_columns(pg_extract) == {"altered": "id token"}
    assert "may have been a partition" in reason(pg_extract, "a")
    assert "may have been public.people or a part of it" in reason(pg_extract, "b")
    pg_extract.configure(f"{lines}\nTABLE public.b, COLSEXCEPT (ssn);").catch_up(expect=3)
    assert not is_on_disk("hunter2", pg_extract.home)
    assert live_columns(pg_extract) == {"b": "id name", "altered": "id token"}
    pg_extract.run("table add", "public.a")
    pg_extract.catch_up()
    pg_extract.assert_equal("a")


def test_renamed_schemas_long_names_and_partition_bounds_let_nothing_out(pg_extract, postgres):
    long = "a_name_that_the_server_cuts_short_" * 2
    postgres.sql(
        "CREATE SCHEMA vault; CREATE SCHEMA app",
        "CREATE TABLE p (id int, ssn text) PARTITION BY LIST (ssn)",
        "CREATE TABLE p1 PARTITION OF p (PRIMARY KEY (id)) FOR VALUES IN ('hunter2')",
    )
    lists = "TABLE app.*, COLSEXCEPT (token);\nTABLE public.p, COLSEXCEPT (ssn);"
    pg_extract.register(f"{lists}\nTABLE *.*;\nSCHEMAEXCLUDE vault\nTABLEEXCLUDE public.{long}")
    postgres.sql("ALTER SCHEMA vault RENAME TO safe; ALTER SCHEMA app RENAME TO shop")
    for table, column in (("safe.a", "a"), ("shop.b", "token"), (long, "c")):
        postgres.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, {column} text)")
        postgres.sql(f"INSERT INTO {table} VALUES (1, 'hunter2')")
    pg_extract.catch_up()
    assert live_columns(pg_extract) == {"p1": "id", "b": "id"}
    assert not is_on_disk("hunter2", pg_extract.home)


def test_a_typing_error_is_refused_at_first_and_later_holds_up_only_its_tables(pg_extract, postgres):
    extract = pg_extract
    postgres.sql(
        "CREATE TABLE users (id int PRIMARY KEY, email text); INSERT INTO users VALUES (1, 'old')",
        f"CREATE TABLE secrets {SECRETS}; CREATE TABLE t (id int PRIMARY KEY)",
    )
    for line, expected in (
        ("TABLE public.*, COLSEXCEPT (emial);", "lists emial"),
        ("TABLE public.*, COLSEXCEPT (address);", "lists address"),
        ("TABLEEXCLUDE public.secrest", "the exclusion public.secrest may be meant for it"),
        ("SCHEMAEXCLUDE pubilc", "may be meant for it"),
    ):
        assert expected in extract.configure(f"TABLE public.*;\n{line}").run("register", expect=3).stderr
    extract.register("INITIALLOAD\nTABLE public.*;").catch_up()

    hold = "TABLE public.*;\nTABLEEXCLUDE public.secrest\n"
    for number, line in enumerate(("public.*, COLSEXCEPT (emial)", "public.uesrs, COLSEXCEPT (email)"), 2):
        values = f"VALUES ({number}, 'hunter2')"
        postgres.sql(
            f"INSERT INTO users {values}; INSERT INTO secrets {values}; INSERT INTO t VALUES ({number})"
        )
        extract.configure(f"{hold}TABLE {line};").catch_up(expect=3)
        waiting = ["users", "secrets", *["uesrs"] * ("uesrs" in line)]
        assert states(extract) == {"t": "live", **dict.fromkeys(waiting, "not captured")}
    extract.configure(f"{hold}TABLE public.*, COLSEXCEPT (email);").catch_up(expect=3)
    assert (live_columns(extract), cleared(extract, "users")) == ({"t": "id", "users": "id"}, ["email"])

    extract.configure(f"{hold}TABLE public.*, COLSEXCEPT (address);").catch_up(expect=3)
    assert "lets email through" in reason(extract, "users")
    assert not is_on_disk("hunter2", extract.home)
    extract.assert_equal("t")


def test_a_layout_says_which_columns_are_newly_left_out(pg_extract, postgres):
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, a text, b text, c text, d text, e text)")
    pg_extract.register()
    postgres.sql("ALTER TABLE t DROP d", "INSERT INTO t VALUES (1)")
    pg_extract.configure("TABLE public.t, COLSEXCEPT (a);").catch_up()
    postgres.sql("ALTER TABLE t RENAME b TO x")
    pg_extract.configure("TABLE public.t, COLSEXCEPT (a, x);").catch_up()
    pg_extract.run("unregister", "--yes")
    pg_extract.register("TABLE public.t, COLS (id, e);")
    assert cleared(pg_extract, "t") == ["a", "b", "c"]


def test_a_corrected_list_clears_the_target_of_a_table_that_waited(pg_extract, postgres, shared_postgres):
    with fresh_database(shared_postgres.url) as url, closing(Source(url)) as target:
        postgres.sql(f"CREATE TABLE people {PEOPLE}", "INSERT INTO people VALUES (1, 'hunter2', 'a')")
        replicat = Replicat(pg_extract.register("INITIALLOAD\nTABLE public.*;"), target)
        replicat.sync()
        pg_extract.configure("TABLE public.*, COLSEXCEPT (snn);").catch_up(expect=3)
        pg_extract.configure("TABLE public.*, COLSEXCEPT (ssn);")
        replicat.sync()
        assert [(row["name"], row.get("ssn")) for row in target.rows("people")] == [("a", None)]


def test_a_choice_follows_a_rename_and_ends_with_its_table(pg_extract, postgres):
    names = ("queued", "served", "renamed", "other.added", "other.remade")
    postgres.sql("CREATE SCHEMA other", *(f"CREATE TABLE {name} (id int PRIMARY KEY)" for name in names))
    pg_extract.register()
    pg_extract.run("table remove", "public.served", "public.renamed", "--yes")
    pg_extract.run("table add", "other.*")
    pg_extract.catch_up()
    pg_extract.run("table remove", "public.queued", "--yes")
    for name in ("queued", "served", "other.remade"):
        postgres.sql(
            f"DROP TABLE {name}; CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1)"
        )
    postgres.sql(
        "ALTER TABLE renamed RENAME TO out; CREATE TABLE renamed (id int PRIMARY KEY)",
        "ALTER TABLE other.added RENAME TO still_in; INSERT INTO other.still_in VALUES (1)",
    )
    for _ in range(2):
        pg_extract.catch_up()
        assert states(pg_extract) == dict.fromkeys(("queued", "served", "renamed", "still_in"), "live")
    pg_extract.assert_equal("queued", "served")
    pg_extract.assert_equal("still_in", schema="other")


@pytest.mark.parametrize("clause", ["COLSEXCEPT (ssn)", "MASK (ssn = LAST 4)"])
@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE u ALTER g DROP EXPRESSION",
        "ALTER TABLE u ALTER g DROP EXPRESSION; ALTER TABLE u RENAME g TO h; UPDATE u SET id = 2",
        "CREATE TABLE bak AS TABLE u; ALTER TABLE bak ADD PRIMARY KEY (id)",
    ],
)
def test_a_column_that_was_generated_from_a_hidden_one_stays_hidden(postgres, pg_extract, clause, change):
    postgres.sql("CREATE TABLE u (id int PRIMARY KEY, ssn text)")
    postgres.sql("ALTER TABLE u ADD g text GENERATED ALWAYS AS (left(ssn, 4)) STORED")
    postgres.sql("INSERT INTO u VALUES (1, 'hush1234')")
    pg_extract.register(f"INITIALLOAD\nTABLE public.u, {clause};\nTABLE public.*;").catch_up()
    postgres.sql(change)
    pg_extract.catch_up()
    rows = pg_extract.records("load", "update")
    assert {row.layout.table for row in rows} == {"u", *["bak"] * ("bak" in change)}
    assert "hush" not in str([row.after for row in rows])
