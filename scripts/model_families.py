"""Fine-tunes a tiny random model of each family in every way, against the stock libraries, and prints the table.

It takes the names of families, by default all, and needs the `test`, `finetune` and `quantize` extras.
"""

import contextlib
import os
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))


def main(names: list[str]) -> int:
    from families import FAMILIES, METHODS, check

    print(f"| family | kind | batches | {' | '.join(METHODS)} |\n|{'---|' * (3 + len(METHODS))}")
    failures = 0
    for name in names or FAMILIES:
        layouts, cells = set(), []
        for method in METHODS:
            try:
                layouts.add(check(name, method))
                cells.append("ok")
            except Exception:
                print(f"{name}, {method}:\n{traceback.format_exc(-4)}", file=sys.stderr)
                cells.append("**failed**")
        failures += cells.count("**failed**")
        print(f"| `{name}` | {FAMILIES[name].kind} | {', '.join(sorted(layouts))} | {' | '.join(cells)} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(TRAINER_CACHE=f"{folder}/cache", HF_HUB_OFFLINE="1")
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        sys.exit(main(sys.argv[1:]))
