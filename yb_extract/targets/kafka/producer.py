"""Sends messages in Kafka transactions. The queue is capped in bytes, and only a commit proves delivery."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import repeat
from operator import length_hint

from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka import Message as Report

from yb_extract.errors import YbxError
from yb_extract.formats.messages import Message
from yb_extract.targets.kafka import errors
from yb_extract.targets.kafka.client import POLL_SECONDS, KafkaClient

BY_KEY = -1
_ABORT_SECONDS = 2
_LONGEST_COMMIT_SECONDS = 10  # a stop has to wait for it


def _note_refusal(refusals: list[tuple[KafkaError, str]], error: KafkaError, report: Report) -> None:
    is_consequence = error.code() in (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)
    if not refusals and not is_consequence:
        refusals.append((error, f"send to topic {report.topic()}"))


def _cause_of(error: BaseException) -> KafkaError:
    """Find Kafka's error. The library runs callbacks after a fatal one, which hides it in a SystemError."""
    buried: BaseException | None = error
    while buried and not isinstance(buried, KafkaException):
        buried = buried.__cause__
    if buried is None:
        raise error
    cause: KafkaError = buried.args[0]
    return cause


class TransactionalProducer:
    """The producer of one session. After any error it is abandoned, and never recovered."""

    def __init__(self, client: KafkaClient) -> None:
        self._client = client
        self._began_at: float | None = None
        self._longest_seconds = client.config.transaction_seconds
        self._commit_seconds = min(client.config.settings.timeout_seconds, _LONGEST_COMMIT_SECONDS)
        self._refusals: list[tuple[KafkaError, str]] = []
        # A method as the callback would keep the producer, and its connections, alive in a cycle.
        reports = {"on_delivery": partial(_note_refusal, self._refusals)}
        self._producer = client.create(Producer, client.config.producer() | reports)

    def fence(self) -> None:
        """Fence off older producers. On return, their last transaction is committed or aborted."""
        with self._explaining(doing := "take over the transactional id"):
            self._client.retry(doing, self._producer.init_transactions, self._producer.poll)

    def prepare(self, topic: str) -> None:
        """Make the producer fetch a topic's metadata now.

        By itself it would take a second to find a new topic, and minutes to notice a changed one.
        """
        with self._explaining(doing := f"look up topic {topic}"):
            self._client.retry(doing, lambda s: self._producer.list_topics(topic, s), self._producer.poll)

    @contextmanager
    def in_transaction(self) -> Iterator[None]:
        """Begin a transaction unless one is open, and afterwards raise for any message that was refused."""
        with self._explaining("send the transaction"):
            if self._began_at is None:
                self._producer.begin_transaction()
                self._began_at = time.monotonic()
            yield
            self._producer.poll(0)
        if self._refusals:
            raise self._problem(*self._refusals[0])
        if self._is_overdue():
            raise errors.outlasted(self._longest_seconds)

    def send(self, topic: str, message: Message, partition: int = BY_KEY) -> None:
        """Queue a message, and wait for room if need be."""
        try:
            if message.headers:
                self._producer.produce(topic, message.value, message.key, partition, headers=message.headers)
            else:
                self._producer.produce(topic, message.value, message.key, partition)
        except BufferError:
            if not len(self._producer):
                raise self._problem(KafkaError(KafkaError._QUEUE_FULL), f"send to topic {topic}") from None
            self._drain(len(self._producer) // 2)
            self.send(topic, message, partition)
        except KafkaException as error:
            raise self._explain(error.args[0], f"send to topic {topic}") from None

    def send_all(self, topic: str, keys: Sequence[bytes | None], values: list[bytes], partition: int) -> None:
        """Do what `send` does, for many messages without headers."""
        left = iter(values)
        try:
            deque(map(self._producer.produce, repeat(topic), left, keys, repeat(partition)), maxlen=0)
        except (BufferError, KafkaException):
            for place in range(len(values) - length_hint(left) - 1, len(values)):
                self.send(topic, Message(keys[place], values[place]), partition)

    def flush(self) -> None:
        """Wait until the brokers have all that was sent, so that the topics' ends lie after it."""
        with self._explaining("send the transaction"):
            self._drain(0)

    def commit(self) -> None:
        """Commit the transaction, with no retry.

        After a timeout the outcome is unknown, and the next session finds it out.

        The library offers to resume a commit that timed out. But if its own thread was the late one, it takes
        the answer to one step for that of the next, and may abort the process.
        """
        with self._explaining("commit the transaction"):
            self._drain(0)
            try:
                self._producer.commit_transaction(self._commit_seconds)
            except KafkaException as error:
                if error.args[0].retriable():
                    self._began_at = None  # so that no further transactional call is made
                raise
        self._began_at = None

    def poll(self) -> None:
        with self._explaining("stay connected"):
            self._producer.poll(0)

    def abandon(self) -> None:
        """Abort the open transaction, so that consumers need not wait for the next start to do so.

        The library first waits for the messages in flight, and they must not be purged to hurry it: before
        Kafka 3.6, one that lands after the abort opens a transaction that nobody ends. If the wait runs out,
        the next start aborts under a new epoch, and then the brokers refuse them.
        """
        with suppress(KafkaException, SystemError):
            if self._began_at is not None:
                self._producer.abort_transaction(_ABORT_SECONDS)

    def _drain(self, down_to: int) -> None:
        """Wait for the queue to shrink. Each acknowledgement restarts the timeout, for slow networks."""
        wait = self._producer.poll if down_to else self._producer.flush
        while (queued := len(self._producer)) > down_to:
            for _ in self._client.waiting("have messages acknowledged", self._producer.poll):
                wait(POLL_SECONDS)
                if len(self._producer) < queued:
                    break
                if abort_cause := self._abort_cause():
                    raise KafkaException(abort_cause)

    def _is_overdue(self) -> bool:
        return self._began_at is not None and time.monotonic() - self._began_at >= self._longest_seconds

    def _abort_cause(self) -> KafkaError | None:
        """Find why the open transaction cannot commit. The library says so only if we begin another."""
        try:
            if self._began_at is not None:
                self._producer.begin_transaction()
        except KafkaException as error:
            cause: KafkaError = error.args[0]
            return cause if cause.fatal() or cause.txn_requires_abort() else None
        return None

    @contextmanager
    def _explaining(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (KafkaException, SystemError) as error:
            raise self._explain(_cause_of(error), doing) from None

    def _explain(self, cause: KafkaError, doing: str) -> YbxError:
        """Build the error for the first failure, as after a refused message all calls say "wrong state"."""
        with suppress(KafkaException, SystemError):
            self._producer.poll(0)
        abort_cause = self._abort_cause()
        if self._refusals and not (abort_cause and abort_cause.fatal()):
            return self._problem(*self._refusals[0])
        return self._problem(abort_cause or cause, doing)

    def _problem(self, error: KafkaError, doing: str) -> YbxError:
        # The broker ends an overdue transaction by fencing its producer.
        if error.code() in errors.FENCED and self._is_overdue():
            return errors.outlasted(self._longest_seconds)
        return self._client.problem(error, doing)
