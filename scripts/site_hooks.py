"""For MkDocs. The pages are written to be read in the repository, so their links lead to the README and to programs."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
_LINK = re.compile(r"\]\((?!https?:|#)([^)#]+)")
_TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".toml": "toml", ".slurm": "bash"}


def _page_of(path: str) -> str:
    """From a path in the repository to one on the site."""
    if path in _TOP_PAGES:
        return _TOP_PAGES[path]
    return path.removeprefix("docs/") if path.startswith("docs/") else f"source/{path}.md"


def on_files(files: Any, config: Any) -> Any:
    for name, page in _TOP_PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text(encoding="utf-8")))
    pages = [*(ROOT / name for name in _TOP_PAGES), *(ROOT / "docs").glob("*.md")]
    linked = {(page.parent / target).resolve() for page in pages for target in _LINK.findall(page.read_text("utf-8"))}
    for path in sorted(linked):
        name = path.relative_to(ROOT.resolve()).as_posix()
        if _page_of(name).startswith("source/") and path.is_file():
            text = f"# `{name}`\n\n````{_LANGUAGES.get(path.suffix, 'text')}\n{path.read_text('utf-8')}````\n"
            files.append(File.generated(config, _page_of(name), content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri.startswith("source/"):
        return markdown
    folder = "" if page.file.src_uri in _TOP_PAGES.values() else "docs"
    return _LINK.sub(lambda link: f"]({_page_of(posixpath.normpath(posixpath.join(folder, link[1])))}", markdown)
