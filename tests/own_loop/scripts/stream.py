"""A causal model on a shuffled stream of text, for a number of steps."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from datasets import load_dataset
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import trainer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--data", required=True, help="a pattern of text files")
parser.add_argument("--out", default="out")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--context", type=int, default=256)
parser.add_argument("--every", type=int, default=500)
args = parser.parse_args()


def blocks(rows):
    ids = [token for row in tokenizer(rows["text"])["input_ids"] for token in row]
    return {"input_ids": [ids[at : at + args.context] for at in range(0, len(ids) - args.context + 1, args.context)]}


accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
data = load_dataset("text", data_files=args.data, split="train", streaming=True)
data = data.shuffle(seed=0, buffer_size=100).map(blocks, batched=True, batch_size=50, remove_columns="text")
loader = DataLoader(data.with_format("torch"), batch_size=4, num_workers=2, drop_last=True)
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = get_cosine_schedule_with_warmup(optimizer, 2, args.steps * accelerator.num_processes)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
saved = trainer.Checkpoints(
    accelerator, args.out, model=model, optimizer=optimizer, loader=loader, scheduler=scheduler, every=args.every
)

step = saved.step
for batch in saved.batches():
    with accelerator.accumulate(model):
        loss = model(batch["input_ids"], labels=batch["input_ids"]).loss
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    step += accelerator.sync_gradients
    if step == args.steps:
        break

accelerator.unwrap_model(model).save_pretrained(
    args.out, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
)
