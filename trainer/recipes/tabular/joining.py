"""Labels that come in a file of their own, such as y_train.csv or train_labels.csv."""

import re

from trainer import InputError
from trainer.recipes.kit import listing, say
from trainer.recipes.tabular.table import Table

NAMED_FOR_LABELS = re.compile(r"(label|target|outcome)s?[^/\\]*$", re.IGNORECASE)


def join_labels(table: Table, label: str, name: str) -> None:
    """The files were read one below the other. If that left labels without inputs, put them side by side."""
    labels = table.columns[label]
    labelled = [row for row, value in enumerate(labels) if value is not None]
    beside_labels = {key for key, cells in table.columns.items() if any(cells[row] is not None for row in labelled)}
    if not labelled or (len(beside_labels) > 2 and not NAMED_FOR_LABELS.search(table.places[labelled[0]])):
        return  # that file has inputs of its own
    inputs = [cells for key, cells in table.columns.items() if key not in beside_labels]
    described = [row for row in range(len(labels)) if any(cells[row] is not None for cells in inputs)]
    shared = [key for key in beside_labels if any(table.columns[key][row] is not None for row in described)]
    if not described or len(shared) > 1:
        return
    if shared:
        ids = table.texts(shared[0])
        by_id = {ids[row]: labels[row] for row in labelled}
        known = {ids[row] for row in described}
        fits = len(by_id) == len(labelled) and len(known) == len(described) and known >= by_id.keys()
        found, how = [by_id.get(ids[row]) for row in described], f"by {shared[0]!r}"
    else:
        fits, found, how = len(labelled) == len(described), [labels[row] for row in labelled], "in their order"
    if not fits:
        raise InputError(
            f"in {name}, the rows with {label!r} have only {listing(sorted(beside_labels))}, and do not match the "
            f"other files' rows {how}. Join them into one table, or give one file as --data"
        )
    say(f"{label!r} is in a file of its own, and is matched with the rows {how}")
    columns = {
        key: [cells[row] for row in described] for key, cells in table.columns.items() if key not in beside_labels
    }
    table.become([table.places[row] for row in described], columns | {label: found})
