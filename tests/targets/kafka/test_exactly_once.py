"""Each change once, in order for each key, whatever dies."""

import random
import re
import time
from collections import defaultdict

import pytest

from tests.support.trails import encode_tuple, table, writing_empty_tables
from tests.support.waiting import wait_for
from tests.support.workload import writers
from tests.targets.kafka.consumer import table_from
from tests.targets.kafka.withholding import WithholdingProxy
from yb_extract.config.home import Home
from yb_extract.errors import TransientError
from yb_extract.replicat.group import ReplicatGroup
from yb_extract.targets.kafka.client import KafkaClient
from yb_extract.targets.kafka.config import KafkaConfig
from yb_extract.targets.kafka.topics import Topics

pytestmark = pytest.mark.xdist_group("kafka")


def test_the_replicat_and_the_broker_are_killed_at_random(postgres, pg_extract, replicat, broker):
    def count_up(connection, generator):
        connection.execute("UPDATE counter SET n = n + 1 WHERE id = %s", [generator.randrange(20)])
        rows = 3000 if generator.random() < 0.01 else 2
        connection.execute("INSERT INTO event (pad) SELECT 'x' FROM generate_series(1, %s)", [rows])

    def deliver_some():
        before = replicat.status().get("position")
        replicat.wait_until(lambda: replicat.status().get("position") not in (None, before), seconds=120)

    postgres.sql(
        "CREATE TABLE counter (id int PRIMARY KEY, n int)",
        "CREATE TABLE event (id serial PRIMARY KEY, pad text)",
    )
    pg_extract.register().start()
    postgres.sql("INSERT INTO counter SELECT generate_series(0, 19), 0")
    replicat.configure("TOPICOPTIONS PARTITIONS 3\nTARGETTIMEOUT 5 SECONDS").launch()
    generator = random.Random(8)
    with writers(postgres, count_up, seed=8, count=1, pause_seconds=0.02):
        for victim in generator.sample(["replicat"] * 6 + ["broker", "both"], 8):
            deliver_some()
            time.sleep(generator.random() * 0.3)
            if victim != "replicat":
                broker.kill()
            if victim != "broker":
                replicat.kill()
                replicat.launch()
            if victim != "replicat":
                broker.start()
    pg_extract.stop()
    pg_extract.catch_up()
    replicat.stop()
    replicat.configure().catch_up()

    counts = defaultdict(list)
    for message in replicat.read("counter"):
        counts[message.key["id"]].append(message.value["after"]["n"])
    assert counts == {id: list(range(n + 1)) for id, n in postgres.sql("SELECT id, n FROM counter")}
    events = replicat.ids("event")
    assert sorted(events) == [id for (id,) in postgres.sql("SELECT id FROM event ORDER BY id")]
    assert table_from(replicat.read("counter")) == postgres.rows("counter")


def test_a_withheld_acknowledgement_holds_the_position_back(trail, replicat_of, broker):
    with writing_empty_tables(trail) as scribe:
        scribe.describe(table(2, "b"))
        scribe.begin(1, "withhold this")
        scribe.buffer.append(b"I\0\0\0\2N" + encode_tuple("2", "v"))
        scribe.commit(1)
    replicat = replicat_of(trail)
    with WithholdingProxy(broker.proxy_port, broker.proxied_port, b"withhold this"):
        url = f"kafka://127.0.0.1:{broker.proxy_port}"
        replicat.configure(url=url, properties="compression.type=none").launch()
        replicat.wait_until(lambda: replicat.ids("b", isolation="read_uncommitted"), "b's row")
        replicat.wait_until(lambda: replicat.status().get("waiting_for"), "the Replicat to say that it waits")
        assert replicat.ids("t") == replicat.ids("b") == []
        replicat.kill()
    replicat.configure().catch_up()
    assert (replicat.ids("t"), replicat.ids("b")) == ([1], [2])
    assert replicat.ids("b", isolation="read_uncommitted") == [2, 2]


def test_an_abort_does_not_overtake_a_message_on_its_way(trail, replicat_of, broker):
    """A message that lands after the abort opens a transaction that nobody ends, which blocks its topic."""
    with writing_empty_tables(trail) as scribe:
        scribe.insert(1, "delay this")
    replicat = replicat_of(trail)
    with WithholdingProxy(
        broker.proxy_port, broker.proxied_port, b"delay this", delays_requests=True
    ) as proxy:
        url = f"kafka://127.0.0.1:{broker.proxy_port}"
        replicat.configure(url=url, properties="compression.type=none").launch()
        replicat.wait_until(proxy.has_seen_marker.is_set, "the message to be on its way")
        replicat.stop()
        proxy.release()
        wait_for(lambda: replicat.ids(isolation="read_uncommitted") == [1], "the message to land")
    replicat.configure().start()
    replicat.wait_until(replicat.ids, "the row to be sent again")
    replicat.stop()
    assert replicat.ids() == [1]


def test_a_commit_whose_answer_is_lost_is_not_repeated(trail, replicat_of, broker):
    with writing_empty_tables(trail) as scribe:
        replicat = replicat_of(trail)
        replicat.catch_up()
        scribe.insert(1)
    # EndTxn ends in the transactional id, the producer's id and epoch, and "commit".
    commit = re.compile(rb"(?s)\A.{4}\0\x1a.*-replicat-rep1.{10}\x01\Z")
    answers = iter([True, False])  # the first commit only claims the position

    def is_withheld(request):
        return bool(commit.match(request)) and not next(answers, True)

    with WithholdingProxy(broker.proxy_port, broker.proxied_port, is_withheld) as proxy:
        replicat.configure("TARGETTIMEOUT 2 SECONDS", url=f"kafka://127.0.0.1:{broker.proxy_port}").launch()
        replicat.wait_until(proxy.has_seen_marker.is_set, "the commit")
        replicat.wait_until(lambda: "cannot commit the transaction" in replicat.log)
        with writing_empty_tables(trail) as scribe:
            scribe.insert(2)
        replicat.wait_until(lambda: 2 in replicat.ids())
    assert replicat.ids() == [1, 2]


def test_a_topic_that_a_broker_does_not_know_yet_is_waited_for(trail, replicat_of):
    """Just after its creation, one broker may list the position's topic while another does not."""
    settings = ReplicatGroup.load(Home(replicat_of(trail).home), "REP1").settings
    with pytest.raises(TransientError, match="cannot find the end"):
        Topics(KafkaClient(KafkaConfig.load(settings))).extents("not-known-yet", 1)


def test_the_position_is_read_up_to_the_true_end_of_its_topic(trail, replicat_of, broker):
    replicat = replicat_of(trail)
    topic = f"{replicat.prefix}-position-rep1"
    with writing_empty_tables(trail) as scribe:
        scribe.insert(1)
        replicat.catch_up()
        stranger = broker.producer(transactional_id=topic)
        stranger.init_transactions(60)
        stranger.begin_transaction()
        stranger.produce(topic, b"1", b'"other"')
        stranger.flush(30)
        [*_, saved] = broker.read(topic)
        replicat.configure("TARGETTIMEOUT 1 SECONDS").launch()
        replicat.wait_until(lambda: "cannot read the position" in replicat.log)
        replicat.kill()

        for _ in range(300):
            stranger.produce(topic, b'"never committed"', b'"position"')
        stranger.flush(30)
        stranger.abort_transaction(60)
        scribe.insert(2)
    assert f"delivers from {saved.value['position']}" in replicat.configure().catch_up().stderr
    assert replicat.ids() == [1, 2]

    broker.configure(topic, cleanup_policy="delete")
    assert "would let that expire" in replicat.run("check", expect=1).stdout
    assert "would let that expire" in replicat.catch_up(expect=3).stderr
    broker.delete_messages(topic)
    broker.configure(topic, cleanup_policy="compact")
    assert "YBX-5007" in replicat.catch_up(expect=3).stderr

    replicat.run("unregister", "--yes")
    assert "has messages from before" in replicat.catch_up(expect=3).stderr
    assert replicat.ids() == [1, 2, 1, 2]

    broker.admin.delete_topics([topic])[topic].result()
    wait_for(lambda: not broker.topics(topic))
    assert "which held the position, was deleted" in replicat.catch_up(expect=3).stderr
    replicat.run("unregister", "--yes")
    replicat.catch_up(expect=3)
    assert replicat.ids() == [1, 2] * 3
