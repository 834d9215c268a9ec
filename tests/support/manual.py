"""The manual's pages, and the programs in them."""

import re

from harness import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def documented_reader():
    exec(blocks("checkpoints.md", "python")[0], names := {})
    return names["read_tensors"]
