"""Checks that each link between the project's pages leads to a file, and to a heading if it names one."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from examples import PAGES, ROOT


def prose_of(page: Path) -> str:
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text(encoding="utf-8"))


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield f"{page}: this link leads nowhere: {link}"


if __name__ == "__main__":
    pages = [*map(Path, sys.argv[1:])] or [*PAGES, ROOT / "CHANGELOG.md"]
    sys.exit("\n".join(failure for page in pages for failure in broken_links(page)) or None)
