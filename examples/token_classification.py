"""Tags words, as for named entities. The model brings its loss, and batches are grouped by length.

accelerate launch examples/token_classification.py --data tagged.jsonl

Each row has a list of `tokens` and as many `ner_tags`, which are names or numbers.
"""

from dataclasses import dataclass
from pathlib import Path

from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorForTokenClassification

import trainer


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/token_classification")
    data: str = "tagged.jsonl"
    """A file, or a dataset on the Hub."""
    model: str = "distilbert/distilbert-base-uncased"
    """An encoder's Hub name or folder."""
    epochs: float | None = 3
    lr: float = 5e-5
    group_by_length: bool = True


def build(config):
    rows = trainer.source(config.data, streaming=False)
    tags = sorted({tag for row in rows["ner_tags"] for tag in row})
    tokenizer = AutoTokenizer.from_pretrained(config.model)

    def encode(row):
        """A word's first token has its tag."""
        encoded = tokenizer(row["tokens"], is_split_into_words=True, truncation=True)
        words = encoded.word_ids()
        firsts = [None if word == before else word for before, word in zip([None, *words], words, strict=False)]
        return {**encoded, "labels": [-100 if word is None else tags.index(row["ner_tags"][word]) for word in firsts]}

    def outputs(model, batch):
        is_right = model(**batch).logits.argmax(2) == batch["labels"]
        return {"right": is_right.sum(1), "words": (batch["labels"] != -100).sum(1)}

    return trainer.Task(
        model=AutoModelForTokenClassification.from_pretrained(config.model, id2label=dict(enumerate(map(str, tags)))),
        train_data=rows.map(encode),
        val_data="holdout",
        collate=DataCollatorForTokenClassification(tokenizer),
        outputs=outputs,
        metrics=lambda outputs: {"accuracy": outputs["right"].sum() / outputs["words"].sum()},
    )


if __name__ == "__main__":
    trainer.main(build, Settings)
