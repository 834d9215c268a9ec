"""trainer.mix, and several --data."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import pytest
import samples
import streamed
from drawing import assert_epochs, flat, stream_of, take
from harness import assert_identical, cli, contents, curve, lines, rewound
from hypothesis import given, settings
from hypothesis import strategies as st
from shards import write_shards

import trainer
from trainer import Config, InputError, mix
from trainer.cli.replay import replay

ROWS = {"long": range(90), "listed": range(100, 107), "few": range(200, 203)}
weights = st.tuples(*[st.integers(0, 9) | st.floats(0.01, 5)] * 3).filter(any)


def mixture(numbers):
    return mix(
        {"long": stream_of(40, 5, 30, 15), "listed": list(ROWS["listed"]), "few": Few()},
        dict(zip(ROWS, numbers, strict=True)),
    )


class Few:
    def __iter__(self):
        return iter(ROWS["few"])


def of(name, batch):
    return [row for row in batch if row in ROWS[name]]


@pytest.mark.slow
@given(weights, st.integers(1, 20))
def test_no_source_is_ever_a_whole_example_off_and_each_has_whole_epochs(numbers, batch_size):
    batches, _ = take(mixture(numbers), 60, Config(batch_size=batch_size, shuffle_window=8))
    for name, weight in zip(ROWS, numbers, strict=True):
        drawn = itertools.accumulate(len(of(name, batch)) for batch in batches)
        assert all(abs(n - step * batch_size * weight / sum(numbers)) < 1 for step, n in enumerate(drawn, 1))
        assert_epochs([of(name, batch) for batch in batches], ROWS[name])


@settings(max_examples=25)
@given(weights, st.lists(st.tuples(st.integers(0, 15), st.sampled_from([1, 2, 3])), min_size=3, max_size=3))
def test_a_mixture_depends_on_no_launch_and_no_stop(numbers, legs):
    config, found, state = Config(batch_size=6, shuffle_window=8, lanes=3), [], None
    for steps, processes in legs:
        more, state = take(mixture(numbers), steps, replace(config, workers=int(steps == 3)), processes, state)
        found += more
    assert (found, state) == take(mixture(numbers), len(found), config)


def test_every_lane_of_every_source_is_drawn_and_every_process_has_the_shares():
    data = mix({"a": stream_of(*[1000] * 8), "b": [-1]})
    batches, _ = take(data, 200, Config(batch_size=8))
    assert all(batch[:4].count(-1) == 2 for batch in batches)
    lanes = Counter(row // 1000 for row in flat(batches) if row >= 0)
    assert len(lanes) == 8 and min(lanes.values()) > 70


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([[1], [2]],), "by name"),
        (({"a": [1], "b": [2]}, [3, 1]), "weights go by name"),
        (({"web": [1]}, {"wbe": 1}), "Did you mean web"),
        (({"a": [1], "b": [2]}, {"a": 1}), "'b' needs a weight"),
        (({"a": [1]}, {"a": float("nan")}), "needs a weight"),
        (({"a": [1]}, {"a": 0}), "every weight"),
        (({"a/b": [1]},), "another name"),
        (({"a": mix({"b": [1]})},), "mixture itself"),
    ],
)
def test_a_wrong_mixture_is_refused_with_its_cause(arguments, words):
    with pytest.raises(InputError, match=words):
        mix(*arguments)


@pytest.fixture
def data(tmp_path):
    write_shards(tmp_path / "data", [30, 12, 45, 20, 33])
    return tmp_path / "data"


def test_weights_change_on_a_resume_only_when_allowed_and_replay_follows_them(data, tmp_path, capsys):
    streamed.train(data, out=tmp_path / "whole", mixed=True)
    assert curve(tmp_path / "whole", "data/listed/rows")[-1] == 48
    assert curve(tmp_path / "whole", "data/listed/epochs")[-1] == pytest.approx(48 / 26)
    assert 1 < curve(tmp_path / "whole", "data/mapped/epochs")[-1] < 2 and curve(tmp_path / "whole", "val/own/loss")
    before = contents(run := rewound(tmp_path / "whole", tmp_path / "run", 12))
    with pytest.raises(InputError, match=r"mixture was \[listed 0.166667, .*--allow-change"):
        streamed.train(data, (0, 1, 1), out=run, mixed=True)
    assert contents(run) == before
    streamed.train(data, (0, 1, 1), out=run, mixed=True, allow_change=True, keep=1, eval_every=0)
    assert [curve(run, f"data/{name}/rows")[-1] for name in ("mapped", "own", "listed")] == [72, 48 + 72, 24 + 72]
    for step in (5, 12, 13, 20):
        capsys.readouterr()
        replay(streamed.make_build(data, (0, 1, 1)), streamed.Settings(out=run, mixed=True), step)
        shown = [int(line[4:]) for line in capsys.readouterr().out.splitlines() if line.startswith("id: ")]
        assert sum(n * n for n in shown) / 12 == pytest.approx(curve(run, "train/ids")[step - 1])


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.text_file(tmp_path / "prose.txt")
    samples.jsonl_file(tmp_path / "lang=xx" / "shouts.jsonl", [{"text": s.upper()} for s in samples.sentences(60)])
    samples.jsonl_file(tmp_path / "digits.jsonl", [{"text": str(7**n)} for n in range(40)])
    flags = "--layers 1 --width 16 --context 16 --steps 8 --batch-size 8 --save-every 4 --log-every 1"
    return ["train", "lm", *flags.split()]


@pytest.mark.parametrize("streaming", ["--streaming", "--no-streaming"])
def test_lm_mixes_its_sources_and_validates_on_each(streaming, texts, tmp_path, monkeypatch):
    command = [*texts, streaming, "--data", "web=prose.txt", "lang=xx/shouts.jsonl", "--data-weights", 3, 1]
    cli(*command, "--out", "a")
    assert (curve("a", "data/web/rows")[-1], curve("a", "data/shouts/rows")[-1]) == (48, 16)
    cli(*command, "--out", rewound("a", "b", 4))
    assert_identical("b", "a")
    monkeypatch.chdir("a")
    scores = trainer.load(tmp_path / "a").evaluate()
    assert [scores[f"{name}/loss"] for name in ("web", "shouts")] == [
        pytest.approx(curve(".", f"val/{name}/loss")[-1]) for name in ("web", "shouts")
    ]


def test_named_validation_sets_and_a_source_that_joins_later(texts, tmp_path, capsys):
    command = [*texts, "--tokenizer", "byte", "--val-data", "a=digits.jsonl", "--val-data", "b=prose.txt", "--out", "a"]
    command += ["--monitor", "b/loss", "--data", "prose.txt", "--data", "lang=xx/shouts.jsonl"]
    cli(*command, "--data-weights", 1, 1)
    assert {"val/a/loss", "val/b/loss"} <= lines("a")[-1].keys()
    cli(*command, "digits.jsonl", "--data-weights", 1, 1, 2, "--steps", 12, "--allow-change")
    assert curve("a", "data/digits/rows") == [4, 8, 12, 16]
    cli(*command, "--data-weights", 1, 1, "--steps", 13, "--allow-change")
    (tmp_path / "digits.jsonl").write_text(json.dumps({"text": "1" * 999}))
    cli(*command, "digits.jsonl", "--data-weights", 1, 1, 2, "--steps", 14, "--allow-change", code=2)
    assert "cannot go on with a change to the source digits" in capsys.readouterr().err


def test_a_source_that_leaves_takes_its_figures_with_it_and_not_its_characters(texts, tmp_path, capsys):
    command = [*texts, "--out", "a", "--allow-change", "--data"]
    cli(*command, "digits.jsonl", "prose.txt", "lang=xx/shouts.jsonl", "--data-weights", 1, 1, 1)
    cli(*command, "prose.txt", "digits.jsonl", "--data-weights", 1, 1, "--steps", 10)
    assert "shouts" not in (tmp_path / "a/model/training.json").read_text()
    capsys.readouterr()
    cli("inspect", "a")
    assert "val/shouts" not in capsys.readouterr().out

    (tmp_path / "greek.txt").write_text("λ the\n" * 400)
    cli(*command, "prose.txt", "greek.txt", "--data-weights", 1, 1, "--steps", 12, code=2)
    assert "vocabulary lacks: 'λ'" in capsys.readouterr().err
    cli(*command, "prose.txt", "--steps", 12, code=2)
    assert "give it a weight of 0" in capsys.readouterr().err


def test_a_glob_that_the_shell_expanded_is_not_taken_for_a_mixture(texts, capsys):
    cli(*texts, "--data", "prose.txt", "digits.jsonl", code=2)
    assert "a glob in quotes" in capsys.readouterr().err


def test_finetune_mixes_conversations_and_text_from_a_config_file(texts, tmp_path, capsys):
    samples.tiny_language_model(tmp_path / "llama")
    samples.sums_file(tmp_path / "sums.jsonl")
    (tmp_path / "a.toml").write_text('data = ["sums.jsonl", "digits.jsonl"]\ndata_weights = [3, 1]\nmodel = "llama"')
    cli("train", "finetune", "--config", "a.toml", "--steps", 2, "--out", "a")
    assert curve("a", "data/sums/rows") == [12] and curve("a", "val/digits/loss")
    assert "digits: " in capsys.readouterr().out and trainer.load("a").predict("1 plus 1?", max_tokens=2)
