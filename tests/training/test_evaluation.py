"""Metrics of a whole set, sums with their own divisor, and named validation sets."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import toy
from harness import checkpoints, cli, curve, run
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import JobConfig, Metrics, network, rows
from sklearn.metrics import f1_score, roc_auc_score
from torchmetrics.functional.classification import multiclass_auroc

import trainer
from trainer import Config, InputError, Task


def loss(model, batch):
    return {"loss": torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")}


def task(**changes):
    return Task(**{"model": network(), "train_data": rows(40, 0), "val_data": rows(25, 1), "loss": loss} | changes)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_metrics_are_those_of_the_averaged_model_on_the_whole_set(precision, tmp_path):
    def metrics(found):
        scores, labels = found["scores"].softmax(1), found["label"]
        f1, auc = f1_score(labels, scores.argmax(1), average="macro"), roc_auc_score(labels, scores, multi_class="ovr")
        return {"f1": f1, "auc": auc, "auroc": multiclass_auroc(scores, labels, 3)}

    def outputs(model, batch):
        return {
            "scores": model(batch[0]).to(torch.bfloat16 if precision == "bf16" else None),
            "label": batch[1].numpy(),
        }

    config = Config(out=tmp_path, steps=9, batch_size=4, ema=0.7, lr=0.02, precision=precision)
    result = trainer.train(task(outputs=outputs, metrics=metrics), config)
    inputs, labels, _ = rows(25, 1).tensors
    expected = metrics({"scores": result.model.eval()(inputs).detach(), "label": labels})
    tolerance = 1e-6 if precision == "fp32" else 0.05
    assert {name: result.metrics[f"val/{name}"] for name in expected} == pytest.approx(
        {name: float(value) for name, value in expected.items()}, abs=tolerance
    )


@settings(max_examples=15)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=11), st.integers(1, 5), st.booleans())
def test_each_example_gives_one_entry_in_the_datas_order(tmp_path_factory, lengths, micro, streamed):
    def outputs(_, batch):
        ragged = [torch.full((row["length"],), row["id"]) for row in batch]
        padded = torch.nn.utils.rnn.pad_sequence(ragged, True, -1)
        return {"ragged": ragged, "padded": padded, "rows": batch, "text": np.array([str(row["id"]) for row in batch])}

    data, seen = [{"id": n, "length": length} for n, length in enumerate(lengths)], []
    own = task(train_data=data, val_data=toy.Rows(data) if streamed else data, collate=list, outputs=outputs)
    own = replace(own, loss=lambda model, _: {"loss": model[0].bias.sum()}, metrics=lambda o: seen.append(o) or {})
    trainer.train(own, Config(out=tmp_path_factory.mktemp("run"), steps=1, batch_size=micro))
    (found,), expected = seen, [[n] * length for n, length in enumerate(lengths)]
    assert found["rows"] == data and found["text"] == [str(row["id"]) for row in data]
    assert [entry.tolist() for entry in found["ragged"]] == expected
    assert [entry[entry >= 0].tolist() for entry in found["padded"]] == expected


def test_a_pair_has_its_own_divisor_in_training_and_evaluation(tmp_path):
    def with_pairs(model, batch):
        odd = batch[2] % 2 == 1
        return loss(model, batch) | {"odd": (batch[2][odd].sum(), odd.sum()), "never": (0, 0)}

    result = trainer.train(task(loss=with_pairs), Config(out=tmp_path, steps=4, batch_size=10, grad_accum=2))
    assert (result.metrics["train/odd"], result.metrics["val/odd"]) == (20, 12)
    assert "train/never" not in result.metrics and curve(tmp_path, "val/never") == [None]


def test_the_best_checkpoint_and_patience_follow_a_named_sets_metric(tmp_path, capsys):
    class Peaking(Metrics):
        settings = (("monitor", "max:b/peak"), ("patience", 2), ("keep", 1))

        def metrics(self, outputs):
            return {"peak": -abs(self.step - 4) if len(outputs["id"]) == 23 else self.step}

    result = Peaking().train(JobConfig(out=tmp_path, steps=20))
    assert result.step == 8 and checkpoints(tmp_path) == [4, 8] and trainer.load(tmp_path, "best").step == 4
    assert (result.metrics["val/a/peak"], result.metrics["val/b/count"], result.metrics["val/tiny/odd_id"]) == (
        4,
        23,
        1,
    )
    assert "step 8  validation b  loss" in capsys.readouterr().out
    cli("inspect", tmp_path)
    assert "val/b/peak 0 at step 4" in capsys.readouterr().out


def test_the_default_monitor_is_the_first_sets_lowest_loss(tmp_path):
    own = task(val_data={"held": "holdout", "other": rows(5, 2)})
    trainer.train(own, Config(out=tmp_path, steps=6, eval_every=1, keep=1, lr=0.05))
    losses = curve(tmp_path, "val/held/loss")
    assert trainer.load(tmp_path, "best").step == 1 + losses.index(min(losses))
    assert curve(tmp_path, "val/held/count") == [4] * 6
    with pytest.raises(InputError, match="the validation data was"):
        trainer.train(
            replace(own, val_data={"held": "holdout", "other": rows(5, 3)}), Config(out=tmp_path, steps=6, lr=0.05)
        )


def guesses(model, batch):
    return {"guess": model(batch[0]).argmax(1)}


def test_a_monitor_that_the_metrics_do_not_give_costs_no_work(tmp_path, capsys):
    config = Config(out=tmp_path, steps=6, eval_every=4, monitor="max:ff1")

    def build(_):
        return task(outputs=guesses, metrics=lambda _: {"f1": 1})

    with pytest.raises(InputError, match=r"Did you mean f1.*--allow-change"):
        trainer.train(build, config)
    trainer.train(build, replace(config, monitor="f1", allow_change=True))
    assert "resumed from step 4" in capsys.readouterr().out and curve(tmp_path, "val/f1") == [1, 1]


@pytest.mark.parametrize(
    ("changes", "monitor", "message"),
    [
        ({"outputs": guesses}, "loss", "go together"),
        ({"outputs": guesses, "metrics": dict, "val_data": None}, "loss", "metrics need validation data"),
        ({"outputs": lambda m, b: m(b[0]), "metrics": dict}, "loss", "gave a Tensor"),
        ({"outputs": lambda m, b: {"x": m(b[0]).flatten()}, "metrics": dict}, "loss", "75 entries for a batch of 25"),
        ({"outputs": lambda m, b: {"x": [m] * 25}, "metrics": dict}, "loss", "which an output cannot hold"),
        ({"outputs": guesses, "metrics": dict}, "loss", "'guess' is not one number"),
        ({"outputs": guesses, "metrics": lambda _: 0.5}, "loss", "gave a float"),
        ({"outputs": guesses, "metrics": lambda _: {"loss": 1}}, "loss", "in use already"),
        ({"loss": lambda m, b: {"loss": (m(b[0]).sum(), 3)}}, "loss", "give the task a `count`"),
        ({"val_data": {"a/b": rows(2, 0)}}, "loss", "needs another name"),
        ({"val_data": {"a": rows(2, 0), "b": rows(2, 1)}}, "f1", "Give a/f1 or b/f1"),
        ({"val_data": {"a": rows(2, 0), "b": rows(2, 1)}}, "min:b/los", "Did you mean b/loss"),
    ],
)
def test_faulty_evaluation_is_refused_with_the_remedy(changes, monitor, message, tmp_path):
    with pytest.raises(InputError, match=message):
        trainer.train(task(**changes), Config(out=tmp_path, steps=1, monitor=monitor))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux counts it")
def test_gathering_holds_the_outputs_once(tmp_path):
    script = """
import json, re, torch, trainer
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
def outputs(model, batch):
    peaks.append(peak())
    return {"wide": torch.ones(len(batch), 3, 25_000)[:, 0]}
def metrics(found):
    return {"held": (peak() - peaks[0]) / found["wide"].nbytes}
peaks, data = [], torch.ones(8000, 1)
task = trainer.Task(model=torch.nn.Linear(1, 1), train_data=data, val_data=data, outputs=outputs, metrics=metrics,
                    loss=lambda model, batch: {"loss": model(batch).sum()})
print(json.dumps(trainer.train(task, trainer.Config(steps=1)).metrics))
"""
    assert 0.9 < json.loads(run(sys.executable, "-c", script, cwd=tmp_path).splitlines()[-1])["val/held"] < 1.25
