"""Remembers the source's domains and composite types that the target has, and that no copy uses.

Such a type is left alone, since only the DBA's tables may depend on it. Once a copy comes to use it, it is
linked as the source had it at first, so that the changes since then are followed like any others.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from yb_extract.model.structure import Kind, SchemaObject, Structure
from yb_extract.targets.postgres.structure.links import Link, Links
from yb_extract.targets.postgres.structure.wanted import WantedStructure

_PREFIX = "unused "
_KINDS = (Kind.DOMAIN, Kind.COMPOSITE)
_TYPE_KEY = slice(4)
"""The beginning of a check's key, which is the key of its domain."""


def links_in_use(links: Links, wanted: WantedStructure, actual: Structure) -> Iterator[Link]:
    """Yield the ordinary links, and one for each remembered object whose type a copy has come to use."""
    for key, link in links.items():
        subject = wanted.structure.by_key.get(link.key[_TYPE_KEY])
        if not key.startswith(_PREFIX):
            yield link
        elif subject and subject.id in wanted.watched and subject.id not in links:
            former = link.source.parent or link.source.id
            # If the source still has that type under another name, only the names can tell what is what.
            is_renamed = former != subject.id and former in wanted.source.objects
            if there := actual.by_key.get(link.key):
                target = SchemaObject("", there.kind)
                generation = 0 if is_renamed else link.generation
                yield replace(link, target=target, target_key=link.key, generation=generation)


def remembered(links: Links, wanted: WantedStructure, actual: Structure) -> Links:
    """Return the links to keep for the unused types. They name no counterpart, so no plan acts on them."""
    structure = wanted.structure
    types = {structure.key(subject): subject for subject in structure if subject.kind in _KINDS}
    unused = {key for key in actual.by_key if key not in types or types[key].id not in wanted.watched}
    kept = {
        key: one for key, one in links.items() if key.startswith(_PREFIX) and one.key[_TYPE_KEY] in unused
    }
    for key in (unused & types.keys()) - {link.key for link in kept.values()}:
        for subject in (types[key], *structure.parts(types[key], Kind.DOMAIN_CHECK)):
            link, name = links.get(subject.id), structure.key(subject)
            if not (link and link.key == name):
                link = Link(subject, name, structure.generation)
            kept[f"{_PREFIX}{' '.join(name)}"] = Link(link.source, name, link.generation)
    return kept
