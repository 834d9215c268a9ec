import re
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path

import pytest
from harness import ROOT, TRAIN, cli, run

import trainer
from trainer import Config, InputError
from trainer.catalog import recipe_configs
from trainer.cli.arguments import parse
from trainer.config import FREE, marked, seconds


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lm --stpes 5", "--steps"),
        ("lm --steps five", "five"),
        ("lm --steps 0", "--steps must be at least 1"),
        ("lm --lr nan", "--lr must be a number above 0"),
        ("lm --dropout 1", "--dropout must be at least 0 and below 1"),
        ("lm --steps 5 --epochs 1", "Give one of them"),
        ("lm --steps 5 --warmup 6", "longer than the run"),
        ("lm --batch-size 10 --micro-batch-size 4", "--batch-size 12 would work"),
        ("lm --batch-size 8 --micro-batch-size 2 --grad-accum 2", "--batch-size 4 would work"),
        ("lm --width 100 --heads 3", "multiple of 6"),
        ("lm --time-limit soon", "not a duration"),
        ("lm --num_processes 2", "before the script's name"),
        ("lm --mixed_precision=bf16", "--precision"),
        ("lm --data missing.txt", "missing.txt does not exist"),
        ("lm --data emtpy.txt", "Did you mean empty.txt"),
        ("lm --data empty.txt", "empty.txt is empty"),
        ("lm --data short.txt", "too few for --context"),
        ("lm --data short.txt --subset a", "--subset applies to Hub"),
        ("lm --data short.txt --val-split dev", "no split 'dev'"),
        ("lm --data short.txt --streaming --epochs 1", "--epochs needs indexed"),
        ("lm --out short.txt", "is a file"),
        ("lm --config typo.toml", "unknown key layres. Did you mean layers?"),
        ("lm --config wrong-type.toml", "many"),
        ("lm --config short.txt", "not valid UTF-8 TOML"),
        ("lm --check --profile", "Give one of them"),
        ("imgae", "Did you mean image?"),
        ("image --freeze-backbone", "needs a pretrained --model"),
        ("tabular", "--data is missing"),
        ("tabular --streaming", "does not apply"),
        ("finetune", "--model is missing"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_leaves_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {
        "empty.txt": "",
        "short.txt": "a few words",
        "typo.toml": "layres = 2",
        "wrong-type.toml": 'steps = "many"',
    }
    for name, text in files.items():
        Path(name).write_text(text)
    cli("train", *words.split(), code=2)
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "code"), [("--help", 0), *((f"{name} --help", 0) for name in recipe_configs()), ("lm --steps 0", 2)]
)
def test_help_and_bad_flags_do_not_import_torch(words, code):
    output = run(sys.executable, "-X", "importtime", TRAIN, *words.split(), code=code)
    assert "tyro" in output and not re.search(r"\| +(torch|numpy)$", output, re.MULTILINE) and "Traceback" not in output


@dataclass
class Mine(Config):
    depth: int = 2
    sizes: tuple[int, ...] = (1,)
    fancy: bool = False


def test_a_subclass_adds_flags_and_flags_override_the_file(tmp_path):
    (tmp_path / "a.toml").write_text(
        "depth = 5\nsizes = [3, 4]\nfancy = true\ncompile = true\nepochs = 2\nbatch-size = 8\nlr = 1e-4"
    )
    config, _ = parse(Mine, ["--config", str(tmp_path / "a.toml"), "--depth", "7", "--no-compile", "--steps", "9"])
    assert config == Mine(depth=7, sizes=(3, 4), fancy=True, compile=False, steps=9, batch_size=8, lr=1e-4)
    assert parse(Mine(steps=50, depth=3), ["--epochs", "2"])[0] == Mine(epochs=2, depth=3)


def test_a_subclass_without_the_decorator_is_refused():
    class Forgot(Config):
        depth: int = 2

    with pytest.raises(InputError, match="@dataclass"):
        parse(Forgot, [])


def test_a_wrong_choice_from_python_is_refused():
    with pytest.raises(InputError, match="Did you mean cosine"):
        Config(schedule="cosin").validate()


def test_durations():
    assert [seconds(text, "time_limit") for text in ("5400", "90m", "1h30m", "01:30:00", "1.5h", "1-00:00:01")] == [
        5400
    ] * 5 + [86401]


def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    cli("train", "lm", "--trackers", "wandb", "--out", tmp_path / "run", code=2)
    assert "pip install 'accelerate-trainer[wandb]'" in capsys.readouterr().err


def test_the_public_names_and_flags_are_pinned():
    """Each of these is kept for good. Add to them sparingly, and never take one away."""
    flags = {name: {own.name for own in fields(kind)} for name, kind in recipe_configs().items()}
    general, of_recipes = {own.name for own in fields(Config)}, set.intersection(*flags.values())
    found = {"python": trainer.__all__, "config": general, "recipes": of_recipes - general}
    found |= {name: own - of_recipes for name, own in flags.items()}
    pinned = (ROOT / "tests" / "fixtures" / "public-names.txt").read_text().splitlines()
    assert sorted(f"{group} {name}" for group, names in found.items() for name in names) == pinned
    assert all(callable(getattr(trainer, name)) for name in trainer.__all__)


def test_a_field_keeps_its_mark_when_a_subclass_changes_its_default():
    @dataclass
    class Own(Config):
        log_every: int = 3
        note: str = field(default="", metadata={"resume": "free"})

    assert {"log_every", "note"} <= marked(Own, FREE) and "lr" not in marked(Own, FREE)
