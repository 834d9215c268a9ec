"""A message's remedy is followed, and must work."""

import re
import shlex
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
import samples
from harness import ROOT, cli, contents

import trainer
from trainer.cli.commands import command_line

LM = "train lm --data a.txt --layers 1 --width 16 --context 8 --batch-size 4 --val-rows 4 --steps 2 --out run"
ENDLESS = LM.replace("--steps 2 ", "")
PATIENT = f"{ENDLESS} --lr 1e-30 --eval-every 1 --patience 1"
TUNE = "train finetune --model ../model --data sums.jsonl --steps 1 --batch-size 2 --val-rows 2 --out run"
IMAGE = "train image --data photos --steps 1 --batch-size 4 --width 6 --out run"
MATCH = "evaluate run --exact-match --max-tokens 2"
TABLE = "train tabular --steps 2 --out run --label kind --data"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remedies")
    samples.tiny_language_model(folder / "model")
    samples.tiny_image_model(folder / "backbone")
    return folder


@pytest.fixture(autouse=True)
def files(home, monkeypatch):
    monkeypatch.chdir(tempfile.mkdtemp(dir=home))
    samples.sums_file(Path("sums.jsonl"))
    samples.labelled_file(Path("classes.jsonl"))
    samples.preferences_file(Path("pairs.jsonl"))
    samples.image_folder(Path("photos"), each=4)
    Path("splits").mkdir()
    samples.text_file(Path("a.txt"), 30)
    samples.text_file(Path("b.txt"), 20)
    good = '{"text": "one two three four five six"}\n' * 20
    rows = [(f"{n * 37 % 50 / 7:.2f}", "ab"[n % 2]) for n in range(40)]
    tables = {
        "t.csv": "x,kind\n" + "".join(f"{x},{kind}\n" for x, kind in rows),
        "bare.csv": "".join(f"{x},{n % 2 + 2}\n" for n, (x, _) in enumerate(rows)),
        "marks.csv": "x;kind\n" + "".join(f"1,{100 + n * 37 % 50};{kind}\n" for n, (_, kind) in enumerate(rows)),
        "stray.csv": "x,kind\nunknown,a\n" + "".join(f"{x},{kind}\n" for x, kind in rows),
        "huge.csv": "x,kind\n" + "1.79e308,a\n" * 3 + "".join(f"{x},{kind}\n" for x, kind in rows),
        "na.csv": "x,kind\n1.5,NA\n" + "".join(f"{x},{kind}\n" for x, kind in rows),
        "bad.jsonl": good + "{oops\n" + good,
        "two.jsonl": '{"a": "one two three four five six", "b": "x"}\n' * 20,
        "splits/test.jsonl": good,
        "splits/validation.jsonl": good,
        "odd.parquet": good,
        "accents.txt": "ça et là, où il a été\n" * 30,
        "named.jsonl": '{"q": "1+1", "r": "2"}\n' * 20,
        "wide.csv": "x,y,kind\nunknown,1,a\n" + "".join(f"{x},{x},{kind}\n" for x, kind in rows),
        "one.csv": "x,kind\n1,a\n",
        "same.csv": "x,kind,other\n" + "".join(f"{x},a,{kind}\n" for x, kind in rows),
        "short.txt": "a few words, and then a few more of them",
    }
    for name, text in tables.items():
        Path(name).write_text(text)


def refusal(words, capsys, monkeypatch):
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["trainer", *shlex.split(words)])
    with pytest.raises(SystemExit) as ended:
        command_line()
    assert ended.value.code in (1, 2)
    return capsys.readouterr().err


# What ran before, the command that is refused, its remedy, and what is added to follow it. \1 is from the message.
CASES = [
    ("", f"{LM} --micro-batch-size 3", r"(--batch-size \d+) would work", r"\1"),
    ("", f"{LM} --micro-batch-size 3", r"so would (--micro-batch-size 2)$", r"\1"),
    ("", f"{LM} --grad-accum 3", r"so would (--grad-accum 2)$", r"\1"),
    ("", f"{LM} --heads 3", r"multiple of (\d+)", r"--width \1"),
    ("", f"{LM} --warmup 3", "Lower it", "--warmup 2"),
    ("", f"{LM} --time-limit soon", r"Write it as .* or (\S+)", r"--time-limit \1"),
    ("", f"{LM} --stall-timeout never", r"Write it as \d+, (\w+)", r"--stall-timeout \1"),
    ("", f"{LM} --monitor los", r"Did you mean (\w+)", r"--monitor \1"),
    ("", f"{LM} --data a.tx", r"Did you mean (\S+)\?", r"--data \1"),
    ("", LM.replace("a.txt", "a.txt b.txt"), r"as in `.*(--data-weights 3 1)`", r"\1"),
    ("", f"{LM} --data bad.jsonl", "pass (--skip-bad-rows)", r"\1"),
    ("", f"{LM} --data two.jsonl", r"columns are: (\w+).* with (--text-column)", r"\2 \1"),
    ("", f"{LM} --data short.txt --context 64", "a shorter --context", "--context 4"),
    ("", f"{LM} --encoding utf9", r"like (utf-8)", r"--encoding \1"),
    ("", f"{LM} --out a.txt", "Give a folder", "--out other"),
    ("", f"{LM} --out .", "Give an empty or new folder", "--out other"),
    ("", f"{LM} --out s3://bucket/run", "add --checkpoints URL", "--out run --checkpoints store"),
    ("", f"{TABLE} bare.csv", "give (--no-header)", r"\1 --label 2"),
    ("", f"{TABLE} marks.csv", "--decimal", "--decimal comma"),
    ("", f"{TABLE} stray.csv", "--missing", "--missing unknown"),
    ("", f"{TABLE} huge.csv", "give it to --missing", "--missing 1.79e308"),
    ("", f"{TABLE} na.csv", "--missing", "--missing NA"),
    ("", f"{TABLE} t.csv --label knid", r"Did you mean (\w+)", r"--label \1"),
    (LM, f"{LM} --steps 3", "add (--allow-change)", r"\1"),
    (LM, f"{LM} --seed 1 --allow-change", "another --out", "--out other"),
    (LM, f"{LM} --data b.txt", "the run's own flags and files", "--data a.txt"),
    (LM, f"{LM} --lr 0.5 --allow-change", "Also raise (--steps)$", r"\1 3"),
    (LM, f"{LM} --steps 1 --allow-change", "that (--steps) gives. Raise it", r"\1 3"),
    (f"{ENDLESS} --epochs 0.1", f"{ENDLESS} --epochs 0.2", "--epochs 0.2 gives .*add (--allow-change)", r"\1"),
    (f"{ENDLESS} --epochs 0.1", f"{ENDLESS} --epochs 0.1 --lr 0.5 --allow-change", "raise (--epochs)$", r"\1 0.2"),
    (f"{PATIENT} --steps 9", f"{PATIENT} --steps 12 --allow-change", "Also raise (--patience)$", r"\1 3"),
    (LM, f"{TABLE} t.csv", "Give another --out", "--out other"),
    (f"{LM} --checkpoints store", f"{LM} --steps 3 --allow-change", r"Add (--checkpoints \S+)", r"\1"),
    (LM, f"{LM} --out new --init-from run --layers 2", "Build the same model", "--layers 1"),
    (LM, "predict run a --checkpoint 7", r"Choose last, best, or (\d+)", r"--checkpoint \1"),
    (LM, "export run out --format onnx", r"Give (--format \w+)", r"\1"),
    (LM, "evaluate run/model", "Give --data", "--data b.txt"),
    ("", f"{LM} --data splits", r"the splits (\w+).*with (--split)", r"\2 \1"),
    ("", f"{LM} --data odd.parquet", "give its --format", "--format json"),
    ("", f"{LM} --data accents.txt --encoding ascii", "--encoding names another", "--encoding utf-8"),
    ("", f"{TABLE} same.csv", "Give another --label", "--label other"),
    ("", f"{TABLE} stray.csv", r"(--categorical \S+)", r"\1"),
    ("", f"{TABLE} na.csv", "or (--missing '')", r"\1"),
    ("", f"{IMAGE} --size 4", r"at least (\d+)", r"--size \1"),
    ("", f"{TUNE} --context 2", "Raise --context", "--context 64"),
    ("", f"{TUNE} --data named.jsonl", "--prompt-column", "--prompt-column q --response-column r"),
    ("", f"{TUNE} --lora-targets q_prj", r"Did you mean (\w+)", r"--lora-targets \1"),
    (LM, f"{MATCH} --data b.txt", "Give --answer-pattern", "--answer-pattern ' (.*)'"),
    (LM, "predict run a --top-p 2", "between 0 and 1", "--top-p 0.5"),
    ("", TABLE.removesuffix(" --data"), "--data is missing. Give a file", "--data t.csv"),
    ("", TUNE.replace("--model ../model", ""), "or a folder", "--model ../model"),
    ("", f"{TUNE} --data named.jsonl --prompt-column q", "Give both", "--response-column r"),
    ("", f"{TABLE} t.csv --separator comma", "one character", "--separator ,"),
    ("", f"{TABLE} wide.csv", r"(--ignore \S+)", r"\1"),
    ("", f"{LM} --checkpoints photos", "Give a new prefix", "--checkpoints new"),
    (LM, f"{MATCH} --data b.txt --answer-pattern '=(.*)'", "Give one that does", "--answer-pattern ' (.*)'"),
    (LM, f"{MATCH} --answer-pattern ' (.*)'", "Give --data", "--data b.txt"),
    (f"{LM} --checkpoints store", f"{LM} --checkpoints empty", "another --out", "--out other"),
    (
        f"{LM} && {LM} --out b --checkpoints store",
        f"{LM} --checkpoints store",
        "an empty --out",
        "--out c --steps 3 --allow-change",
    ),
    (
        f"{LM} && {LM} --out b --checkpoints store",
        f"{LM} --checkpoints store",
        "another --checkpoints",
        "--checkpoints new --steps 3 --allow-change",
    ),
    (
        f"{LM} --checkpoints own && {LM} --out b --checkpoints store",
        f"{LM} --checkpoints store",
        r"(--checkpoints \S+own)",
        r"\1 --steps 3 --allow-change",
    ),
]
# The same, where following the remedy takes other commands than the refused one.
REWRITTEN = [
    ("", f"{ENDLESS} --epochs 1 --streaming", "Give --steps", f"{LM} --streaming --data splits/test.jsonl"),
    ("", f"{LM} --check --profile", "Give one of them", f"{LM} --replay 1"),
    ("", f"{LM} --same-bits --compile", "Drop --compile", f"{LM} --same-bits"),
    ("", f"{TUNE} --method full --lora-dropout 0.1", "Drop them", f"{TUNE} --method full"),
    ("", f"{TUNE} --method full --quantize nf4", "Drop one of them", f"{TUNE} --method full"),
    (LM, f"{LM} --init-from run --out new --tokenizer byte", "Drop --tokenizer", f"{LM} --init-from run --out new"),
    (LM, "predict run ç", "again with (--tokenizer byte)", rf"{LM} --out new \1 && predict new ç --max-tokens 1"),
    (
        LM,
        f"{LM} --data accents.txt --init-from run --out new",
        "--tokenizer byte",
        f"{LM} --tokenizer byte --out b && {LM} --data accents.txt --init-from b --out new",
    ),
    (
        TUNE,
        f"{TUNE} --model run --out new",
        "give (--init-from run) in place of --model",
        TUNE.replace("--model ../model", r"\1") + " --out new",
    ),
    (
        TUNE,
        f"{TUNE} --model run --out new",
        "`trainer (export run DIR --merge)`",
        rf"\1 && {TUNE} --model DIR --out new",
    ),
    (
        TUNE,
        f"{TUNE} --objective classify --data classes.jsonl --init-from run --out new",
        "adding --merge",
        f"export run DIR --merge && {TUNE} --objective classify --data classes.jsonl --model DIR --out new",
    ),
    (
        TUNE,
        f"{TUNE} --objective dpo --data pairs.jsonl",
        "another --out",
        f"{TUNE} --objective dpo --data pairs.jsonl --out new",
    ),
    (
        TUNE,
        f"{TUNE} --method full --init-from run --out new",
        "adding --merge",
        f"export run DIR --merge && {TUNE} --method full --model DIR --out new",
    ),
    (
        f"{LM} --checkpoints store",
        f"{LM} --checkpoints store --out b --seed 1",
        "another --out and another --checkpoints",
        f"{LM} --checkpoints new --out c --seed 1",
    ),
    (f"{TABLE} t.csv", "predict run stray.csv", "as the decimal mark. Mend the input[^-]*$", "predict run t.csv"),
    (
        f"{LM} --tokenizer byte",
        "evaluate run --data bad.jsonl",
        "line 21: .*Mend the input[^-]*$",
        "evaluate run --data splits/test.jsonl",
    ),
    (TUNE, "evaluate run --data pairs.jsonl", "Give rows with one answer$", "evaluate run --data sums.jsonl"),
    ("", f"{LM} --epochs 1", "Give one of them", f"{ENDLESS} --epochs 0.1"),
    ("", f"{LM} --time-limit 0", "Without the flag", LM),
    ("", f"{LM} --subset en", "Drop the flag", LM),
    ("", f"{LM} --checkpoints run/store", "Drop the flag", LM),
    ("", f"{TUNE} --revision main", "Drop the flag", TUNE),
    ("", f"{TUNE} --beta 0.5", "applies to (--objective dpo)", rf"{TUNE} --beta 0.5 \1 --data pairs.jsonl"),
    ("", f"{IMAGE} --freeze-backbone", "a pretrained --model", f"{IMAGE} --freeze-backbone --model ../backbone"),
    ("", f"{TABLE} t.csv --streaming", "Drop it", f"{TABLE} t.csv"),
    ("", f"{LM} --data a.txt b.txt", "a glob in quotes", f"{LM} --data '[ab].txt'"),
    (LM, "export run out --merge", "Drop the flag", "export run out"),
    (f"{TABLE} t.csv", "evaluate run --exact-match", "Drop the flag", "evaluate run"),
    (
        f"{TABLE} t.csv",
        f"{TABLE} t.csv --init-from run --out new --categorical x",
        "Drop the flag",
        f"{TABLE} t.csv --init-from run --out new",
    ),
    (
        f"{LM} --checkpoints store && {LM} --out b && {LM} --out b --steps 3 --allow-change",
        f"{LM} --out b --checkpoints store --steps 4 --allow-change",
        "Give an empty --out",
        f"{LM} --out c --checkpoints store --steps 4 --allow-change",
    ),
    (f"{LM} && export run DIR", "export run DIR", "Give a new one", "export run OTHER"),
]


ALL = [(before, refused, remedy, f"{refused} {added}") for before, refused, remedy, added in CASES] + REWRITTEN


def give(commands):
    for command in filter(None, commands.split(" && ")):
        cli(*shlex.split(command))


@pytest.mark.slow
@pytest.mark.parametrize(("before", "refused", "remedy", "followed"), ALL, ids=[case[1][-40:] for case in ALL])
def test_following_it_works(before, refused, remedy, followed, capsys, monkeypatch):
    give(before)
    said = refusal(refused, capsys, monkeypatch).strip()
    found = re.search(remedy, said)
    assert found, said
    before, followed = contents("."), found.expand(followed)
    give(followed)
    said = capsys.readouterr().out
    if remedy == "the run's own flags and files":
        assert "already finished" in said and contents(".") == before
    elif (last := followed.split(" && ")[-1]).startswith("train") and "--replay" not in last:
        step, folder = re.findall(r"the model of step (\d+) is in (\S+)/model", said)[-1]
        assert "already finished" not in said and trainer.load(folder).step == int(step) > 0
    else:
        shows = {"train": "saw examples", "evaluate": "loss|exact_match", "export": "the model of step", "predict": "."}
        assert re.search(shows[last.split()[0]], said), said


def test_a_misspelt_lora_target_beside_a_sound_one_is_named(capsys):
    give(f"{TUNE} --lora-targets q_prj v_proj")
    assert re.search("warning: --lora-targets names q_prj, .* Did you mean q_proj", capsys.readouterr().err)


def test_an_adapter_without_its_base_or_its_reference_is_named(capsys, monkeypatch):
    shutil.copytree("../model", "base")
    preferring = f"{TUNE} --model base --objective dpo --data pairs.jsonl --init-from run --out dpo"
    give(f"{TUNE} --model base && {preferring}")
    Path("dpo/model/reference/adapter.safetensors").unlink()
    assert "give that run's command again" in refusal("evaluate dpo", capsys, monkeypatch)
    give(f"{preferring} && evaluate dpo")
    Path("base").rename("moved")
    assert "Put it or a link to it there" in refusal("predict run a", capsys, monkeypatch)
    Path("base").symlink_to("moved")
    give("predict run a --max-tokens 1")


def test_a_cache_that_cannot_be_written_is_moved(capsys, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", "a.txt/cache")
    assert "Set TRAINER_CACHE to a folder with room" in refusal(LM, capsys, monkeypatch)
    monkeypatch.setenv("TRAINER_CACHE", "cache")
    give(LM)


def test_a_mistyped_file_is_not_classified_without_a_word(capsys):
    give(f"{TUNE} --objective classify --data classes.jsonl && predict run clases.jsonl")
    assert "warning: there is no file clases.jsonl" in capsys.readouterr().err


def test_every_extra_that_a_message_names_exists():
    source = "".join(path.read_text() for path in (ROOT / "trainer").rglob("*.py"))
    named = set(re.findall(r'require\("[\w.]+", "(\w+)"', source))
    assert len(named) > 5 and named <= set(metadata.metadata("accelerate-trainer").get_all("Provides-Extra"))
