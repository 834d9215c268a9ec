"""The `tabular` recipe's error on public tables, against that of scikit-learn's boosted trees."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import trainer
from benchmarks.measuring import Figures, isolated, print_table
from benchmarks.public_tables import TUNED_ON, UNSEEN, PublicTable, split
from trainer.formats.records import stored_defaults
from trainer.recipes.tabular import task as tabular
from trainer.recipes.tabular.config import TabularConfig

_MOST_CATEGORIES = 255  # what the trees take


def _error(table: PublicTable, labels: Any, predicted: Any) -> float:
    """The RMSE, or the share of wrong classes. Half a mistake is added to that, since 0 has no ratio."""
    if table.has_classes:
        return float((sum(str(a) != str(b) for a, b in zip(labels, predicted, strict=True)) + 0.5) / len(labels))
    return math.sqrt(np.square(np.asarray(labels, float) - np.asarray(predicted)).mean())


def _ours(table: PublicTable, frame: Any, seed: int, **settings: Any) -> Figures:
    train, test = split(frame, seed)
    train.to_csv("train.csv", index=False)
    test.to_csv("test.csv", index=False)
    kind: Any = "classification" if table.has_classes else "regression"
    config, began = TabularConfig(data="train.csv", label=table.label, task=kind, seed=seed, **settings), time.time()
    trainer.train(tabular.build, config)
    seconds, answers = time.time() - began, trainer.load(config.out).predict("test.csv")
    predicted = [answer["label" if table.has_classes else "value"] for answer in answers]
    return {"error": _error(table, test[table.label], predicted), "seconds": seconds}


def _trees(table: PublicTable, frame: Any, seed: int, **settings: Any) -> Figures:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    texts = frame.drop(columns=table.label).select_dtypes(exclude="number")
    frame = frame.astype({name: "category" for name in texts if texts[name].nunique() <= _MOST_CATEGORIES})
    train, test = split(frame, seed)
    kind, began = HistGradientBoostingClassifier if table.has_classes else HistGradientBoostingRegressor, time.time()
    trees = kind(random_state=seed, **settings).fit(train.drop(columns=table.label), train[table.label])
    predicted = trees.predict(test.drop(columns=table.label))
    return {"error": _error(table, test[table.label], predicted), "seconds": time.time() - began}


_TREES, _TUNED_TREES = "trees", "slow trees"
_CONTENDERS: dict[str, Callable[..., Figures]] = {
    "ours": _ours,
    "release 1": partial(_ours, **stored_defaults({"recipe": "tabular", "defaults": 1}, set())),
    _TREES: _trees,
    _TUNED_TREES: partial(_trees, learning_rate=0.05, max_iter=2000, early_stopping=True, n_iter_no_change=30),
}


def _means(table: PublicTable, frame: Any, seeds: int) -> dict[str, Figures]:
    runs = {
        name: [isolated(partial(contender, table, frame, seed)) for seed in range(seeds)]
        for name, contender in _CONTENDERS.items()
    }
    return {name: {key: statistics.mean(run[key] for run in own) for key in own[0]} for name, own in runs.items()}


def _against(peer: str, results: list[dict[str, Figures]]) -> list[str]:
    ratios = ([result[name]["error"] / result[peer]["error"] for result in results] for name in _CONTENDERS)
    return [f"{statistics.geometric_mean(own):.3f}" for own in ratios]


def compare(data: Path, rounds: int) -> tuple[list[list[str]], dict[str, dict[str, Figures]]]:
    """Rows to print, and the mean figures by table and contender. Each round has its own seed and its own split."""
    results, rows = {}, []
    with tempfile.TemporaryDirectory() as wheels:
        for name, table in (TUNED_ON | UNSEEN).items():
            frame = table.read(data, Path(wheels))
            results[name] = means = _means(table, frame, rounds)
            errors = (f"{own['error']:.2%}" if table.has_classes else f"{own['error']:,.5g}" for own in means.values())
            rows.append([name, f"{len(frame):,}", *errors, *(f"{means[n]['seconds']:.1f}" for n in ("ours", _TREES))])
    return rows, results


def summary(results: dict[str, dict[str, Figures]]) -> str:
    (ours, former, *_), (of_tuned, *_) = (_against(peer, list(results.values())) for peer in (_TREES, _TUNED_TREES))
    return f"{ours} of boosted trees' (release 1's defaults: {former}), and {of_tuned} of slow trees'"


def measure(data: Path, rounds: int) -> None:
    report(*compare(data, rounds))


def report(rows: list[list[str]], results: dict[str, dict[str, Figures]]) -> None:
    groups: dict[str, Iterable[str]] = {"all": results, "tuned on": TUNED_ON, "unseen": UNSEEN}
    for peer in (_TREES, _TUNED_TREES):
        for group, names in groups.items():
            rows.append([f"{group}, ÷ {peer}", "", *_against(peer, [results[name] for name in names]), "", ""])
    print_table(["table", "rows", *_CONTENDERS, "ours: seconds", "trees: seconds"], rows)
