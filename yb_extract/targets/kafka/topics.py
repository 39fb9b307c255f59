"""Finds, creates and configures topics."""

import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewTopic,
    OffsetSpec,
    ResourceType,
)

from yb_extract.formats import topic_name
from yb_extract.model.names import Name
from yb_extract.targets.kafka import errors
from yb_extract.targets.kafka.client import KafkaClient

COMPACTED = {"cleanup.policy": "compact"}
KEPT_WHOLE = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_BROKERS_DEFAULT = -1
_PROPAGATION_SECONDS = 0.01
_ID_CHARACTERS = 8


class TopicFacts(NamedTuple):
    id: str
    """Tells it from an earlier topic of its name. It is cut short, since each commit stores it."""
    partitions: int


@dataclass(frozen=True)
class TopicSpec:
    """How a topic is created."""

    required: Mapping[str, str]
    """The settings without which messages could be lost."""
    partitions: int | None = None
    """The number of partitions. None leaves it to TOPICOPTIONS, and then to the brokers."""
    preferred: Mapping[str, str] = field(default_factory=dict)
    """The settings that are omitted if the cluster's policy refuses them."""

    def configs(self) -> list[dict[str, str]]:
        """List the combinations of settings to try, best first.

        Each must be tried, since the brokers' errors do not say in a fixed form which setting was refused.
        """
        sizes = range(len(self.preferred), -1, -1)
        kept = (some for size in sizes for some in combinations(self.preferred.items(), size))
        return [{**self.required, **dict(some)} for some in kept]


SCHEMA_TOPIC = TopicSpec(COMPACTED, partitions=1)


def _listed(config: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.items())


def _as_kafka_compares(name: str) -> str:
    return name.replace(".", "_")


class Topics:
    """The cluster's topics, through the admin client."""

    def __init__(self, client: KafkaClient) -> None:
        self._client = client
        self._settings = client.config.settings
        self._admin = client.create(AdminClient, client.config.admin())
        self.poll = self._admin.poll
        with client.trying("list the topics"):
            found = client.retry("list the topics", lambda s: self._admin.list_topics(timeout=s), self.poll)
        self.broker_count = len(found.brokers)
        self._names = {_as_kafka_compares(name): name for name in found.topics}

    def __contains__(self, name: str) -> bool:
        return self._names.get(_as_kafka_compares(name)) == name

    def __iter__(self) -> Iterator[str]:
        return iter(self._names.values())

    def spellings(self, table: Name) -> tuple[str, str]:
        prefix = self._client.config.prefix
        return topic_name(prefix, table), topic_name(prefix, table, keep_underscores=False)

    def name_for(self, table: Name) -> str:
        """Name a table's topic. Kafka refuses `a.b_c` beside `a_b.c`, so the later one is escaped further."""
        usual, escaped = self.spellings(table)
        is_taken = self._names.get(_as_kafka_compares(usual), usual) != usual
        return escaped if is_taken or escaped in self else usual

    def create(self, name: str, spec: TopicSpec) -> None:
        """Create the topic unless it exists."""
        if name not in self:
            self.request(name, spec, is_trial=False)
            self.partition_count(name)
            self._names[_as_kafka_compares(name)] = name

    def request(self, name: str, spec: TopicSpec, *, is_trial: bool) -> None:
        """Ask the brokers to create a topic. A trial raises what `create` would, and changes nothing."""
        partitions = spec.partitions or self._settings.topic_partitions or _BROKERS_DEFAULT
        replicas = self._settings.topic_replicas or _BROKERS_DEFAULT
        fix = (
            f"have an administrator create it with {_listed(spec.required)}"
            f"{' and one partition' if spec.partitions == 1 else ''}, or make TOPICOPTIONS fit the policy"
        )
        with self._client.trying(doing := f"create topic {name}", if_forbidden=fix):
            for config in spec.configs():
                topic = NewTopic(name, partitions, replicas, config=config)
                try:
                    asked = self._admin.create_topics([topic], validate_only=is_trial)
                    self._client.result(doing, asked, self.poll)
                except KafkaException as error:
                    code = error.args[0].code()
                    if code in errors.AGAINST_POLICY and config != spec.required:
                        continue
                    if code != KafkaError.TOPIC_ALREADY_EXISTS:
                        raise
                return

    def describe(self, names: Collection[str]) -> dict[str, TopicFacts]:
        """Describe those of these topics that exist, in one request."""
        found = {}
        with self._client.trying(doing := "describe the topics"):
            asked = self._admin.describe_topics(TopicCollection(list(names))) if names else {}
            for name, answer in asked.items():
                try:
                    topic = self._client.result(doing, {name: answer}, self.poll)
                    found[name] = TopicFacts(str(topic.topic_id)[:_ID_CHARACTERS], len(topic.partitions))
                except KafkaException as error:
                    if error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                        raise
        return found

    def facts(self, name: str) -> TopicFacts:
        """Describe a topic, and wait for a new one to appear."""
        for _ in self._client.waiting(f"look up topic {name}", self.poll):
            if found := self.describe([name]):
                break
            time.sleep(_PROPAGATION_SECONDS)
        return found[name]

    def partition_count(self, name: str) -> int:
        """Count a topic's partitions, and wait for a new topic to appear."""
        with self._client.trying(doing := f"look up topic {name}"):
            for _ in self._client.waiting(doing, self.poll):
                found = self._client.retry(doing, lambda s: self._admin.list_topics(name, s), self.poll)
                topic = found.topics[name]
                if topic.partitions and not topic.error:
                    break
                if topic.error and topic.error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    raise KafkaException(topic.error)
                time.sleep(_PROPAGATION_SECONDS)
        return len(topic.partitions)

    def _config(self, name: str) -> dict[str, Any]:
        with self._client.trying(doing := f"read the settings of topic {name}"):
            asked = self._admin.describe_configs([ConfigResource(ResourceType.TOPIC, name)])
            entries: dict[str, Any] = self._client.result(doing, asked, self.poll)
        return entries

    def cleanup_policy(self, name: str) -> set[str]:
        return {word.strip() for word in self._config(name)["cleanup.policy"].value.split(",")}

    def is_kept_whole(self, name: str) -> bool:
        """Tell whether the topic itself has all the settings that we give one instead of compaction."""
        own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        found = {setting: entry.value for setting, entry in self._config(name).items() if entry.source == own}
        return KEPT_WHOLE.items() <= found.items()

    def resume_compaction(self, name: str) -> None:
        self._configure(name, COMPACTED, f"turn on the compaction of topic {name}")

    def end_compaction(self, name: str) -> bool:
        """Turn compaction off, and return whether it was on. Messages that never expired still do not."""
        policy = self.cleanup_policy(name)
        if "compact" not in policy:
            return False
        wanted = {"cleanup.policy": "delete"} if "delete" in policy else KEPT_WHOLE
        self._configure(name, wanted, f"turn off the compaction of topic {name}")
        return True

    def _configure(self, name: str, wanted: Mapping[str, str], doing: str) -> None:
        """Change a topic's cleanup policy and other settings, and wait until the policy is in force."""
        changes = [ConfigEntry(*pair, incremental_operation=AlterConfigOpType.SET) for pair in wanted.items()]
        resource = ConfigResource(ResourceType.TOPIC, name, incremental_configs=changes)
        with self._client.trying(doing, if_forbidden=f"have an administrator set {_listed(wanted)}"):
            self._client.result(doing, self._admin.incremental_alter_configs([resource]), self.poll)
            for _ in self._client.waiting(doing, self.poll):
                if self.cleanup_policy(name) == {wanted["cleanup.policy"]}:
                    break
                time.sleep(_PROPAGATION_SECONDS)

    def extents(self, name: str, partition_count: int) -> list[range]:
        """Return the offsets of each partition of a topic, with those of open transactions."""
        partitions = [TopicPartition(name, number) for number in range(partition_count)]

        def offsets(which: OffsetSpec) -> list[int]:
            asked = self._admin.list_offsets(
                dict.fromkeys(partitions, which), isolation_level=IsolationLevel.READ_UNCOMMITTED
            )
            return [self._client.result(doing, {p: asked[p]}, self.poll).offset for p in partitions]

        with self._client.trying(doing := f"find the end of topic {name}"):
            first, end = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]
            return list(map(range, offsets(first), offsets(end)))
