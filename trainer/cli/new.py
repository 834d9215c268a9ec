"""`trainer new`: a working project whose train.py holds its own copy of the loop."""

import re
import shlex
from pathlib import Path

from trainer.errors import InputError, listing
from trainer.messages import say

_TEMPLATE = Path(__file__).with_name("template")
_PACKAGE = Path(__file__).parent.parent


def project_files() -> dict[str, str]:
    loop = (_PACKAGE / "loop.py").read_text(encoding="utf-8")
    script = (_TEMPLATE / "train.py").read_text(encoding="utf-8")
    # The template calls trainer's own loop, and so runs as it stands. Here it gets the loop's text in its place.
    script = re.sub(r"^from trainer import train\b.*\n", "", script, flags=re.MULTILINE)
    script = script.replace(
        'if __name__ == "__main__":', f'{loop[loop.index("def train(") :]}\n\nif __name__ == "__main__":'
    )
    files = {"train.py": script, "test_train.py": (_TEMPLATE / "test_train.py").read_text(encoding="utf-8")}
    # A wheel carries the launch configs inside the package; a checkout has them at its top.
    configs = next(
        path for path in (_TEMPLATE / "accelerate_configs", _PACKAGE.parent / "accelerate_configs") if path.is_dir()
    )
    return files | {
        f"accelerate_configs/{path.name}": path.read_text("utf-8") for path in sorted(configs.glob("*.yaml"))
    }


def write_project(folder: Path) -> None:
    files = project_files()
    if taken := [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]:
        raise InputError(f"{folder} already has {listing(taken, 3)}. Nothing was written. Give another folder")
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Give another folder") from error
    say(f"wrote train.py, test_train.py and accelerate_configs/. Next:\n  cd {shlex.quote(str(folder))}")
    say("  accelerate launch train.py   # trains; the same command resumes")
    say("  pytest                       # checks the task")
