"""Delivers to Kafka exactly once: each Kafka transaction holds whole source transactions and our position."""

from yb_extract.replicat.kafka.commands import check, forget
from yb_extract.replicat.kafka.target import KafkaTarget

__all__ = ["KafkaTarget", "check", "forget"]
