"""Short commands for the programs in examples/."""

from harness import ROOT

EXAMPLES = {path.stem: path for path in sorted((ROOT / "examples").glob("*.py"))}
COMMON = "--steps 12 --batch-size 8 --micro-batch-size 4 --log-every 1 --eval-every 3 --save-every 3"


def commands(names, out, *flags):
    own = {"t5": "--model t5 --val-rows 6", "unfreezing": "--unfreeze-every 4 --lr 0.5"}
    for name in names:
        yield from [
            EXAMPLES[name],
            *COMMON.split(),
            *own.get(name, "").split(),
            "--out",
            f"{out}/{name}",
            *flags,
            "THEN",
        ]
