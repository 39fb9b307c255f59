"""Each code's page. `explain` and docs/errors.md are both made from `catalogue.toml`."""

import textwrap
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from yb_extract.errors import Code, YbxError

_SECTIONS = {
    "seen": "What was seen",
    "why": "Why it stopped",
    "confirm": "How to confirm",
    "recover": "How to recover",
}
_PREFACE = """# Errors

`yb-extract explain CODE` prints these pages. This file is the output of `yb-extract explain --markdown`.
"""


@dataclass(frozen=True)
class Page:
    code: Code
    title: str
    seen: str
    why: str
    confirm: str
    recover: str

    @property
    def heading(self) -> str:
        return f"{self.code.label} {self.title}"

    def sections(self) -> list[tuple[str, str]]:
        return [(title, " ".join(getattr(self, name).split())) for name, title in _SECTIONS.items()]

    def as_json(self) -> dict[str, str]:
        texts = {name: text for name, (_, text) in zip(_SECTIONS, self.sections(), strict=True)}
        return {"code": self.code.label, "title": self.title, **texts}

    def as_text(self) -> str:
        blocks = (f"{title}\n{textwrap.indent(_fill(text, 88), '  ')}" for title, text in self.sections())
        return "\n\n".join([self.heading, *blocks])


def _fill(text: str, width: int) -> str:
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)


@cache
def pages() -> dict[Code, Page]:
    entries = tomllib.loads(files("yb_extract.errors").joinpath("catalogue.toml").read_text("utf-8"))
    return {code: Page(code, **entries[code.name]) for code in Code}


def find(text: str) -> Page:
    number = text.strip().upper().removeprefix("YBX").removeprefix("-")
    for code, page in pages().items():
        if str(code.value) == number:
            return page
    raise YbxError(Code.USAGE, f"there is no error {text!r}", "`yb-extract explain` lists them all")


def as_markdown() -> str:
    blocks = [_PREFACE]
    for page in pages().values():
        items = (
            _fill(f"- **{title}.** {text}", 110).replace("\n", "\n  ") for title, text in page.sections()
        )
        blocks.append(f"## {page.heading}\n\n" + "\n".join(items) + "\n")
    return "\n".join(blocks)
