"""Text classification with a weighted sampler, accumulation and a linear schedule."""

import argparse
from collections import Counter

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from datasets import load_dataset
from torch.utils.data import DataLoader, WeightedRandomSampler
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, get_scheduler

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--data", required=True, help="JSON lines with a text and a label")
parser.add_argument("--out", default="out")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--every", type=int, default=500)
args = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
data = load_dataset("json", data_files=args.data, split="train")
data = data.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True, remove_columns="text")
sizes = Counter(data["label"])
sampler = WeightedRandomSampler([1 / sizes[label] for label in data["label"]], len(data))
loader = DataLoader(data, args.batch_size, sampler=sampler, collate_fn=DataCollatorWithPadding(tokenizer))
model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
scheduler = get_scheduler("linear", optimizer, 2, args.epochs * len(loader) // 2)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

for epoch in range(args.epochs):
    model.train()
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")

accelerator.unwrap_model(model).save_pretrained(
    args.out, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
)
