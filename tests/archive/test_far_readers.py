"""What works through an archive: Replicats, commands, the Python reader, purging, and an outage."""

import json
import threading

import pytest
import zstandard

from tests.support.archives import RemoteReplicat, archived
from tests.support.extract import run_command
from tests.support.leaks import is_on_disk
from tests.support.minio import StoreProxy
from tests.support.monitoring import get
from yb_extract.demo.postgres import free_port
from yb_extract.trail import TrailReader, YbxError
from yb_extract.trail.location import locate

pytestmark = pytest.mark.xdist_group("minio")
TABLE = "CREATE TABLE t (id serial PRIMARY KEY, v text)"
A_FILE_OF_ROWS = "INSERT INTO t (v) SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 70000)"
KEY = bytes(range(32)).hex()


@pytest.fixture
def far(pg_replicat, minio):
    pg_replicat.source.sql(TABLE)
    (pg_replicat.home / "params" / "REP1.prm").unlink()
    replicat = RemoteReplicat(pg_replicat.extract, pg_replicat.target, minio.new_archive())
    yield replicat
    replicat.kill()


def test_a_far_replicat_asks_for_loads_and_is_compared_and_cut_over(far):
    source, extract = far.source, far.extract
    source.sql("INSERT INTO t (v) VALUES ('before the trail')")
    extract.register(f"ARCHIVETRAIL {far.url}\nTABLE public.*;").start()
    source.sql("INSERT INTO t (v) VALUES ('streamed')")
    assert "asked the Extract to load public.t" in far.configure("DDL INCLUDE ALL").catch_up().output
    far.assert_equal("t")
    far.run("check")
    assert far.info()["trail"] == far.url
    assert "streamed" in run_command("trail", "dump", far.url, "--home", far.home).stdout
    assert "OK; files: 1," in run_command("trail", "verify", f"{far.url}000000001", "--home", far.home).stdout
    assert "only its Extract purges" in far.run("trail purge", expect=2).output

    assert "copy EXT1's parameter file" in far.run("compare", expect=3).output
    far.copy_extract_file()
    far.start().run("compare")
    far.target.sql("UPDATE t SET v = 'spoiled'")
    far.run("compare", "--repair", expect=1)
    far.wait_until_equal("t")
    extract.stop()
    assert "only its own machine" in far.run("cutover", "--yes", expect=3).output
    extract.start()
    source.sql("INSERT INTO t (v) VALUES ('last')")
    far.run("cutover", "--yes")
    far.assert_equal("t")
    assert not (far.home / "dirdat").exists()


def test_an_outage_is_shown_and_waited_out(far, minio):
    source, extract, port = far.source, far.extract, free_port()
    extract.register(f"ARCHIVETRAIL {far.url}\nMETRICS {port}\nTABLE public.*;")
    confirmed = (
        "SELECT confirmed_flush_lsn > '{}' FROM pg_replication_slots WHERE database = current_database()"
    )
    with StoreProxy(minio) as proxy:
        far.start(env=proxy.env)
        proxy.is_down = True
        extract.start(env=proxy.env)
        before = source.value("SELECT pg_current_wal_lsn()::text")
        source.sql("INSERT INTO t (v) VALUES ('in the outage')")
        extract.wait_for_records(1, "insert")
        extract.wait_until(lambda: extract.status()["archive_error"])
        extract.wait_until(lambda: get(port, "/readyz") == (503, "not ok YBX-5020\n"))
        assert get(port, "/healthz")[0] == 200
        assert 'code="YBX-5020"' in get(port, "/metrics")[1]
        assert "YBX-5020" in extract.run("info").stdout
        far.wait_until(lambda: (far.status()["error"] or {}).get("code") == "YBX-5020")
        extract.stop()
        assert not source.value(confirmed.format(before))

        extract.launch("--until-caught-up", env=proxy.env)
        extract.wait_until(lambda: extract.status().get("archive_error"))
        assert not source.value(confirmed.format(before))
        proxy.is_down = False
        extract.wait_for_exit(0)
        assert source.value(confirmed.format(before))
        far.wait_until_equal("t")


def test_an_old_trail_is_archived_and_purging_waits_for_the_archive_and_its_readers(far, minio):
    source, extract, url = far.source, far.extract, far.url
    extract.register("TABLE public.*;", trail_options="MEGABYTES 1")
    source.sql(*[A_FILE_OF_ROWS] * 3)
    extract.catch_up()
    extract.configure(f"ARCHIVETRAIL {url}\nTABLE public.*;", trail_options="MEGABYTES 1")

    def holders():
        report = json.loads(extract.run("trail purge", "--yes", "--json", "--keep-files", 1).stdout)
        return report["kept"][0]["held_by"]

    with StoreProxy(minio) as proxy:
        proxy.is_down = True
        extract.start(env=proxy.env)
        assert holders() == ["(archive)"]
        proxy.is_down = False
        extract.wait_until(lambda: locate(url)[0].sequences() == [0, 1, 2, 3, 4])
        reader = TrailReader(url, name="audit")
        reader.save([record for record in reader if record.op == "commit"][1].position)
        assert holders() == ["audit"]
        extract.wait_until(lambda: locate(url)[0].sequences() == [2, 3, 4])
        assert [record.op for record in TrailReader(url, name="audit")] == ["begin", "insert", "commit"]
        extract.run("trail release", "audit", "--yes")
        holders()
        extract.wait_until(lambda: sum(map(len, minio.objects(url).values())) < 100_000)
        extract.stop()


def test_an_archive_that_the_extract_has_left_is_not_taken_for_its_trail(far, extract_on, minio):
    source, extract, lines = far.source, far.extract, f"ARCHIVETRAIL {far.url}\nTABLE public.*;"
    extract.register(lines).catch_up()
    far.start()
    for other in ("TABLE public.*;", f"ARCHIVETRAIL {minio.new_archive()}\nTABLE public.*;"):
        source.sql("INSERT INTO t (v) VALUES ('elsewhere')")
        extract.configure(other).catch_up()
        assert "has gone on without" in far.wait_for_exit(3)
        assert "has gone on without" in far.catch_up(expect=3).output
        standby = extract_on(source, home="standby").configure(lines)
        assert "has gone on without" in standby.run("recover", "--yes", expect=3).output
        extract.configure(lines).catch_up()
        far.start().wait_until_equal("t")


def test_a_following_reader_outlasts_an_outage(far, minio, monkeypatch):
    from yb_extract.trail.archive.s3 import shared_storage

    far.extract.register(f"ARCHIVETRAIL {far.url}\nTABLE public.*;").start()
    with StoreProxy(minio) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.env["AWS_ENDPOINT_URL"])
        shared_storage.cache_clear()
        reader, seen = TrailReader(far.url, follow=True), []
        thread = threading.Thread(
            target=lambda: seen.extend(r.after["v"] for r in reader if r.op == "insert")
        )
        thread.start()
        try:
            far.source.sql("INSERT INTO t (v) VALUES ('a')")
            far.extract.wait_until(lambda: seen)
            proxy.is_down, requests = True, proxy.requests.total()
            far.source.sql("INSERT INTO t (v) VALUES ('b')")
            far.extract.wait_until(lambda: proxy.requests.total() > requests + 2)
            proxy.is_down = False
            far.extract.wait_until(lambda: len(seen) > 1)
        finally:
            reader.stop()
            thread.join()
            shared_storage.cache_clear()
    assert seen == ["a", "b"]


def test_no_object_of_an_encrypted_trail_holds_a_value(far, extract_on, minio):
    source, url, env = far.source, far.url, {"TRAIL_KEY": KEY}
    lines = f"ARCHIVETRAIL {url}\nINITIALLOAD\nTABLE public.*;"
    source.sql("INSERT INTO t (v) VALUES ('planted-1')")
    far.extract.configure(f"ENCRYPTTRAIL KEY ?TRAIL_KEY\n{lines}").run("register", env=env)
    source.sql("INSERT INTO t (v) VALUES ('planted-2')", A_FILE_OF_ROWS)
    far.extract.catch_up(env=env)
    source.sql("INSERT INTO t (v) VALUES ('planted-3')")
    new = extract_on(source, home="new").configure(f"DECRYPTTRAIL KEY ?TRAIL_KEY\n{lines}")
    assert "no ENCRYPTTRAIL" in new.run("start", "--take-over", env=env, expect=3).output
    new.configure(f"ENCRYPTTRAIL KEY ?TRAIL_KEY\n{lines}")
    new.run("start", "--take-over", "--until-caught-up", env=env)
    far.configure("DECRYPTTRAIL KEY ?TRAIL_KEY").catch_up(env=env)
    far.assert_equal("t")

    archive = locate(url)[0]
    files = [archive.open(sequence).read(0, 1 << 30) for sequence in archive.sequences()]
    for data in (*minio.objects(url).values(), *files):  # the files have the manifest's tail, decoded
        assert b"planted" not in data
        assert data.count(zstandard.FRAME_HEADER) < 2  # random bytes may have one by chance
    assert len(archived(url, "insert", "load", keys=[KEY])) >= 4


def test_a_far_row_store_follows_a_take_over_with_a_new_key_and_holds_no_value(far, extract_on, minio):
    source, env = far.source, {"OLD": KEY, "NEW": KEY[::-1]}
    lines = f"ARCHIVETRAIL {far.url}\nTABLE public.*;"
    maps = "MAP public.t, TARGET public.t;\nMAP public.t, TARGET public.history, INSERTALLRECORDS;"
    far.extract.configure(f"ENCRYPTTRAIL KEY ?OLD\n{lines}").run("register", env=env)
    far.extract.start(env=env)
    far.configure("DECRYPTTRAIL KEY ?OLD KEY ?NEW", maps).start(env=env)
    source.sql("INSERT INTO t (v) VALUES ('planted-1'), ('planted-2')")
    far.wait_until_equal("t")
    source.sql("UPDATE t SET v = v WHERE id = 1")
    new = extract_on(source, home="new").configure(f"ENCRYPTTRAIL KEY ?NEW\nDECRYPTTRAIL KEY ?OLD\n{lines}")
    new.start("--take-over", env=env)
    assert "YBX-4007" in far.extract.wait_for_exit(3)
    source.sql("DELETE FROM t WHERE id = 2")
    far.stop()
    far.catch_up(env=env)
    new.stop()
    far.assert_equal("t")
    assert far.target.value("SELECT string_agg(right(v, 1), '' ORDER BY v) FROM history") == "1122"
    assert "asked the Extract to load" not in far.log
    assert (far.home / "dirchk" / "REP1" / "rows.db").exists()
    assert not any(is_on_disk("planted", home) for home in (far.home, far.extract.home, new.home))
    assert not any(b"planted" in data for data in minio.objects(far.url).values())


def test_a_far_replicat_follows_unregister_and_register_also_on_a_new_machine(far, extract_on):
    source, extract, lines = far.source, far.extract, f"ARCHIVETRAIL {far.url}\nTABLE public.*;"
    extract.register(lines)
    for machine in (extract, extract_on(source, home="new").configure(lines)):
        extract.run("unregister", "--yes")
        source.sql("INSERT INTO t (v) VALUES ('unregistered')")
        machine.run("register") if machine is extract else machine.run("recover", "--yes")
        machine.start()
        far.catch_up()
        far.assert_equal("t")
        machine.stop()


def test_clear_files_from_before_encryption_are_not_uploaded(far, minio):
    extract, env = far.extract.register(), {"TRAIL_KEY": KEY}
    far.source.sql("INSERT INTO t (v) VALUES ('planted')")
    extract.catch_up()
    encrypted = "ENCRYPTTRAIL KEY ?TRAIL_KEY\nTABLE public.*;"
    extract.configure(both := f"ARCHIVETRAIL {far.url}\n{encrypted}")
    assert "uploaded in the clear" in extract.run("check", env=env, expect=1).output
    assert "uploaded in the clear" in extract.catch_up(env=env, expect=3).output
    assert not minio.objects(far.url)

    extract.configure(encrypted).catch_up(env=env)
    extract.run("trail purge", "--yes", "--keep-files", 1)
    extract.configure(both).catch_up(env=env)
    far.configure("DECRYPTTRAIL KEY ?TRAIL_KEY")
    extract.start(env=env)
    far.catch_up(env=env)
    far.assert_equal("t")


def test_a_store_that_ignores_conditions_and_mistakes_in_the_file_are_refused(far, minio, monkeypatch):
    from yb_extract.trail.archive.s3 import S3Storage
    from yb_extract.trail.archive.uploader import Uploader

    extract = far.extract
    for lines, complaint in (
        ("ARCHIVETRAIL ./backup/ea", "ARCHIVETRAIL takes a URL"),
        ("ARCHIVETRAIL s3://bucket", "must be like s3://"),
        ("RMTTRAIL ./dirdat/rt", "ARCHIVETRAIL"),
        ("RMTHOST localhost, MGRPORT 7809", "ARCHIVETRAIL"),
        ("ARCHIVETRAIL s3://no-such-bucket/ea", "NoSuchBucket"),
    ):
        extract.configure(f"{lines}\nTABLE public.*;")
        assert complaint in extract.run("register", expect=3 if "such" in lines else 2).output
    assert not far.source.slots()
    assert "only its Extract purges" in far.configure("PURGEOLDEXTRACTS").catch_up(expect=2).output

    extract.register("TABLE public.*;")
    monkeypatch.setattr(S3Storage, "put_if", lambda self, path, data, _: self._put(path, data, {}))
    uploader = Uploader(locate(extract.trail)[0], locate(far.url)[0].prefix, "here")
    for _ in range(2):
        with pytest.raises(YbxError, match="ignores conditional writes"):
            uploader.publish((1, 0))


def test_the_extract_tells_a_far_replicat_of_a_move_into_its_exclusion(far):
    source, extract = far.source, far.extract
    source.sql("CREATE SCHEMA app CREATE TABLE o (id int PRIMARY KEY, card text)")
    extract.register(f"ARCHIVETRAIL {far.url}\nTABLE *.*;").start()
    far.configure(maps="MAPEXCLUDE vault.*;\nMAP *.*, TARGET *.*;").catch_up()
    extract.stop()
    source.sql("INSERT INTO app.o VALUES (1, 'earlier')", "ALTER SCHEMA app RENAME TO vault")
    source.sql("INSERT INTO vault.o VALUES (2, 'secret')")
    assert "may be those of vault.o already" in far.sync().output
    assert far.target.sql("TABLE app.o") == []
