"""T5 learns to write dates in ISO form, scored by the exact match of generated text.

accelerate launch examples/t5.py
"""

import random
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import torch.nn.functional as F
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import trainer


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/t5")
    model: str = "google-t5/t5-small"
    """A sequence-to-sequence model's Hub name or folder."""
    steps: int | None = 300
    batch_size: int = 16
    eval_every: int = 100
    monitor: str = "exact_match"


def dates():
    draw, styles = random.Random(0), ["%d %B %Y", "%B %d, %Y", "%A, %d %b %Y", "%d.%m.%Y"]
    days = [date(1950, 1, 1) + timedelta(number) for number in draw.sample(range(30_000), 5000)]
    return [{"written": day.strftime(draw.choice(styles)), "iso": day.isoformat()} for day in days]


def build(config):
    tokenizer = AutoTokenizer.from_pretrained(config.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(config.model, use_safetensors=True)

    def collate(rows):
        inputs, targets = ([row[name] for row in rows] for name in ("written", "iso"))
        inputs, labels = (tokenizer(texts, padding=True, return_tensors="pt") for texts in (inputs, targets))
        labels = labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100)
        inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        return {"inputs": inputs, "labels": labels, "iso": targets}

    def loss(model, batch):
        logits = model(**batch["inputs"], labels=batch["labels"]).logits
        return {"loss": F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")}

    def outputs(model, batch):
        generated = model.generate(**batch["inputs"], max_new_tokens=12)
        return {"answer": tokenizer.batch_decode(generated, skip_special_tokens=True), "iso": batch["iso"]}

    def metrics(outputs):
        matches = [answer == iso for answer, iso in zip(outputs["answer"], outputs["iso"], strict=True)]
        return {"exact_match": sum(matches) / len(matches)}

    def assets(folder):
        """With these beside the weights, `from_pretrained` loads model/."""
        for part in (tokenizer, model.config, model.generation_config):
            part.save_pretrained(folder)

    rows = dates()
    return trainer.Task(
        model=model,
        train_data=rows[200:],
        val_data=rows[:200],
        collate=collate,
        count=lambda batch: (batch["labels"] != -100).sum(),
        loss=loss,
        outputs=outputs,
        metrics=metrics,
        assets=assets,
    )


if __name__ == "__main__":
    trainer.main(build, Settings)
