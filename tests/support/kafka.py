"""A real Apache Kafka broker on loopback, and a consumer's view of it."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewPartitions,
)

from tests.support.extract import Extract
from tests.support.jars import class_path
from tests.support.waiting import wait_for
from yb_extract.demo.postgres import free_port

BROKER = "org.apache.kafka:kafka_2.13:4.1.2"
QUICK_TO_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx512m")
USER, PASSWORD = "cdc", "s3cret=pass word"
FILLER_KEY = b"filler"
_POLICY = Path(__file__).with_name("TopicPolicy.java")
_SETTINGS = """
process.roles=broker,controller
node.id=1
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAIN
listener.security.protocol.map=PLAIN:PLAINTEXT,PROXIED:PLAINTEXT,SECURE:SASL_SSL,CONTROLLER:PLAINTEXT
sasl.enabled.mechanisms=PLAIN
ssl.keystore.password=keystore
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
transaction.abort.timed.out.transaction.cleanup.interval.ms=500
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=4000
log.cleaner.backoff.ms=200
log.cleaner.dedupe.buffer.size=8000000
log.index.size.max.bytes=1000000
create.topic.policy.class.name=TopicPolicy
alter.config.policy.class.name=TopicPolicy
# As before Kafka 3.6, a message that comes after its transaction's end is taken.
transaction.partition.verification.enable=false
"""


class Received(NamedTuple):
    key: object
    value: object
    partition: int
    headers: dict


def strict_json(data):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return None if data is None else json.loads(data, parse_constant=refuse)


class Broker:
    """Its listeners: a plain one, one with TLS and SASL, and one that is advertised at `proxy_port`."""

    def __init__(self, java_options=QUICK_TO_START):
        jars = class_path(BROKER)
        self.folder = Path(tempfile.mkdtemp(prefix="yb-extract-kafka-"))
        self._java = ["java", *java_options, "-cp", f"{jars}{os.pathsep}{self.folder / 'classes'}"]
        self.certificate = self.folder / "certificate.pem"
        ports = [free_port() for _ in range(5)]
        self.port, self.secure_port, self.proxy_port, self.proxied_port, self._controller_port = ports
        self.url = f"kafka://127.0.0.1:{self.port}"
        self._client = {"bootstrap.servers": f"127.0.0.1:{self.port}", "log_level": 0}
        self._client["reconnect.backoff.max.ms"] = 200
        self.admin = self.process = None

    def __enter__(self):
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _prepare(self):
        def listeners(**ports):
            return ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items())

        direct = {"PLAIN": self.port, "SECURE": self.secure_port}
        login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
        (self.folder / "server.properties").write_text(
            f"{_SETTINGS}log.dirs={self.folder / 'data'}\n"
            f"listeners={listeners(**direct, PROXIED=self.proxied_port, CONTROLLER=self._controller_port)}\n"
            f"advertised.listeners={listeners(**direct, PROXIED=self.proxy_port)}\n"
            f"controller.quorum.voters=1@127.0.0.1:{self._controller_port}\n"
            f"ssl.keystore.location={self.folder / 'keystore'}\n"
            f"listener.name.secure.plain.sasl.jaas.config={login}\n"
        )
        keytool = "keytool -keystore keystore -storepass keystore -alias broker"
        for command in (
            [*self._java, "com.sun.tools.javac.Main", "-proc:none", "-d", "classes", _POLICY],
            f"{keytool} -genkeypair -keyalg EC -dname CN=127.0.0.1 -ext SAN=ip:127.0.0.1".split(),
            f"{keytool} -exportcert -rfc -file {self.certificate.name}".split(),
            [
                *self._java,
                "kafka.tools.StorageTool",
                "format",
                "-c",
                "server.properties",
                "-t",
                "A" * 21 + "g",
            ],
        ):
            done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        log = self.folder / "server.log"
        with log.open("w") as output:
            command = [*self._java, "kafka.Kafka", "server.properties"]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)

        def has_started():
            assert self.process.poll() is None, log.read_text()[-3000:]
            return "Kafka Server started" in log.read_text()

        wait_for(has_started, "the broker", seconds=180)
        self.admin = AdminClient(self._client)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def topics(self, prefix=""):
        found = self.admin.list_topics(timeout=30).topics
        return {name: len(topic.partitions) for name, topic in found.items() if name.startswith(prefix)}

    def setting(self, topic, name):
        [answer] = self.admin.describe_configs([ConfigResource("topic", topic)]).values()
        return answer.result()[name].value

    def own_settings(self, topic):
        [answer] = self.admin.describe_configs([ConfigResource("topic", topic)]).values()
        own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        return {name: entry.value for name, entry in answer.result().items() if entry.source == own}

    def configure(self, topic, **settings):
        wanted = {name.replace("_", "."): str(value) for name, value in settings.items()}
        changes = [ConfigEntry(*pair, incremental_operation=AlterConfigOpType.SET) for pair in wanted.items()]
        resource = ConfigResource("topic", topic, incremental_configs=changes)
        self.admin.incremental_alter_configs([resource])[resource].result()
        wait_for(lambda: all(self.setting(topic, name) == value for name, value in wanted.items()), wanted)

    def add_partitions(self, topic, total):
        self.admin.create_partitions([NewPartitions(topic, total)])[topic].result()
        wait_for(lambda: self.topics(topic)[topic] == total, f"{total} partitions")

    def producer(self, **settings):
        return Producer(self._client | {name.replace("_", "."): value for name, value in settings.items()})

    def messages(self, topic, isolation="read_committed"):
        """All that a consumer can read now, in order within each partition."""
        unread = {
            TopicPartition(topic, number, OFFSET_BEGINNING)
            for number in range(self.topics(topic).get(topic, 0))
        }
        options = {"group.id": "tests", "enable.auto.commit": False, "enable.partition.eof": True}
        options |= {"isolation.level": isolation, "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10}
        deadline = time.monotonic() + 120
        with closing(Consumer(self._client | options)) as consumer:
            consumer.assign(list(unread))
            while unread:
                assert time.monotonic() < deadline, f"cannot read {topic} to its end"
                for message in consumer.consume(1000, 0.02):
                    if not message.error():
                        yield message
                    elif message.error().code() == KafkaError._PARTITION_EOF:
                        unread.discard(TopicPartition(topic, message.partition()))
                    else:
                        raise KafkaException(message.error())

    def read(self, topic, isolation="read_committed"):
        return [
            Received(strict_json(m.key()), strict_json(m.value()), m.partition(), dict(m.headers() or ()))
            for m in self.messages(topic, isolation)
            if m.key() != FILLER_KEY
        ]

    def has_aborted(self, topic):
        """Nothing is committed in its first partition, and no transaction is open there."""
        with closing(Consumer(self._client | {"group.id": "tests"})) as consumer:
            return consumer.get_watermark_offsets(TopicPartition(topic, 0), 30)[1] > 0 and not self.read(
                topic
            )

    def delete_messages(self, topic):
        [answer] = self.admin.delete_records([TopicPartition(topic, 0, OFFSET_END)]).values()
        answer.result()

    def compact(self, topic):
        """Have the broker's own cleaner leave at most one message for each key."""
        self.configure(topic, segment_ms=1, min_cleanable_dirty_ratio=0.001, delete_retention_ms=1)
        producer = self.producer(transactional_id=f"filler-{topic}")
        producer.init_transactions(60)

        def is_compacted():
            producer.begin_transaction()
            for partition in range(self.topics(topic)[topic]):  # only a new message closes a segment
                producer.produce(topic, b"{}", FILLER_KEY, partition)
            producer.flush(30)
            producer.abort_transaction(60)  # so that no consumer meets the filler
            with suppress(KafkaException):
                left = self.read(topic)
                keys = {(message.partition, json.dumps(message.key)) for message in left if message.value}
                return len(keys) == len(left)

        wait_for(is_compacted, f"the compaction of {topic}", seconds=90)


class KafkaReplicat(Extract):
    """A Replicat as a user runs it. It shares an Extract's ways of starting, stopping and asking."""

    def __init__(self, home, trail, broker, prefix, name="REP1"):
        self.broker, self.prefix, self._trail = broker, prefix, trail
        super().__init__(home, None, name)

    def configure(self, lines="", url=None, properties="", maps="MAP public.*, TARGET public.*;"):
        (self.home / "kafka.properties").write_text(properties)
        (self.home / "params" / f"{self.name}.prm").write_text(
            f"REPLICAT {self.name}\nTARGETDB {url or self.broker.url}\nEXTTRAIL '{self._trail}'\n"
            f"KAFKAPROPERTIES kafka.properties\nTOPICPREFIX {self.prefix}\n{lines}\n{maps}\n"
        )
        return self

    def topic(self, table):
        return f"{self.prefix}.public.{table}"

    def read(self, table, **options):
        return self.broker.read(self.topic(table), **options)

    def ids(self, table="t", **options):
        return [int(message.key["id"]) for message in self.read(table, **options)]
