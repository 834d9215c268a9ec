"""The other ways to train, each as its own documentation sets it up. Their progress bars and loggers are off."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@dataclass
class Work:
    model: nn.Module
    data: Any
    batch_size: int
    loss: Callable[[Any, Any], Tensor]
    """(model, batch) to the mean loss."""
    steps: int = 10**6
    save_every: int = 0
    """If set, a peer saves under `out` and resumes from there."""
    out: Path = Path("out")

    def loader(self, workers: int) -> DataLoader[Any]:
        return DataLoader(
            self.data,
            self.batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=DEVICE.type == "cuda",
            drop_last=True,
        )

    def newest(self, pattern: str) -> Path | None:
        return max(self.out.glob(pattern), key=lambda path: int("".join(filter(str.isdigit, path.name))), default=None)


def plain(work: Work, workers: int) -> None:
    model, loader, step = work.model.to(DEVICE), work.loader(workers), 0
    optimizer = torch.optim.AdamW(model.parameters())
    if path := work.newest("*.pt"):
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    while step < work.steps:
        for batch in loader:
            work.loss(model, [part.to(DEVICE, non_blocking=True) for part in batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if work.save_every and step % work.save_every == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state, work.out / f"{step}.pt")
            if step == work.steps:
                break


def accelerate(work: Work, workers: int) -> None:
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator, step = Accelerator(dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True)), 0
    parts = work.model, torch.optim.AdamW(work.model.parameters()), work.loader(workers)
    model, optimizer, loader = accelerator.prepare(*parts)
    if path := work.newest("step_*"):
        accelerator.load_state(str(path))
        step = int(path.name[5:])
    while step < work.steps:
        epoch, done = divmod(step, len(loader))
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, done) if done else loader:
            accelerator.backward(work.loss(model, batch))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if work.save_every and step % work.save_every == 0:
                accelerator.save_state(str(work.out / f"step_{step}"))
            if step == work.steps:
                break


def trainer_arguments(work: Work, workers: int, **more: Any) -> Any:
    from transformers import TrainingArguments

    return TrainingArguments(
        output_dir=str(work.out),
        max_steps=work.steps,
        per_device_train_batch_size=work.batch_size,
        learning_rate=1e-3,
        save_strategy="steps" if work.save_every else "no",
        save_steps=work.save_every or 500,
        dataloader_num_workers=workers,
        dataloader_persistent_workers=workers > 0,
        dataloader_pin_memory=DEVICE.type == "cuda",
        dataloader_drop_last=True,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
        **more,
    )


def _in_a_dict(examples: list[Any]) -> dict[str, Any]:
    return {"batch": default_collate(examples)}


def transformers(work: Work, workers: int) -> None:
    from transformers import Trainer

    class OwnLoss(Trainer):
        def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
            return work.loss(model, inputs["batch"])

    trainer = OwnLoss(work.model, trainer_arguments(work, workers), _in_a_dict, work.data)
    trainer.train(resume_from_checkpoint=work.newest("checkpoint-*") is not None)


def lightning(work: Work, workers: int) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model

        def training_step(self, batch: Any) -> Tensor:
            return work.loss(self.model, batch)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint
    savers = [saver(work.out, "{step}", every_n_train_steps=work.save_every, save_top_k=-1)] if work.save_every else []
    lightning.Trainer(
        devices=1,
        max_steps=work.steps,
        gradient_clip_val=1.0,
        callbacks=savers,
        enable_checkpointing=bool(savers),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), work.loader(workers), ckpt_path=work.newest("*.ckpt"))


PEERS = {
    "plain loop": plain,
    "plain Accelerate": accelerate,
    "transformers.Trainer": transformers,
} | ({"Lightning": lightning} if importlib.util.find_spec("lightning") else {})
