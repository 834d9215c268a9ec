"""One table, as people save it."""

import numpy as np
import openpyxl
from samples import table_rows

from trainer.predict.recipe_file import read_recipe
from trainer.recipes.tabular import task as tabular
from trainer.recipes.tabular.config import TabularConfig

HEADER, *BODY = ROWS = table_rows()


def encoded(path, **options):
    task = tabular.build(TabularConfig(data=str(path), **{"label": "kind"} | options))
    batch = task.train_data.stacked(np.arange(len(task.train_data)))
    task.assets(path.parent)
    return read_recipe(path.parent)["classes"], {name: values.tolist() for name, values in batch.items()}


def workbook(path):
    book = openpyxl.Workbook()
    for row in [["Survey"], [], HEADER, *([kind, float(a), int(b), site] for kind, a, b, site in BODY)]:
        book.active.append(row)
    book.create_sheet("empty")
    book.save(path := path.with_suffix(".xlsx"))
    return path
