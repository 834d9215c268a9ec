"""Short commands for the programs in examples/."""

import samples
from harness import ROOT

EXAMPLES = {path.stem: path for path in sorted((ROOT / "examples").glob("*.py"))}
COMMON = "--steps 12 --batch-size 8 --micro-batch-size 4 --log-every 1 --eval-every 3 --save-every 3"


def write_inputs(names, folder):
    inputs = {
        "t5": {"t5": samples.tiny_t5},
        "token_classification": {"bert": samples.tiny_encoder, "tagged.jsonl": samples.tagged_file},
        "whisper": {"whisper": samples.tiny_whisper, "recordings": samples.recordings},
    }
    for name in names:
        for path, write in inputs.get(name, {}).items():
            write(folder / path)


def commands(names, out, *flags):
    own = {"t5": "--model t5 --val-rows 6", "unfreezing": "--unfreeze-every 4 --lr 0.5"}
    own |= {"token_classification": "--model bert", "whisper": "--model whisper --lr 0.003"}
    own |= {"diffusion": "--width 8 --sampling-steps 2 --val-rows 8"}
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
