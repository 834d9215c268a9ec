"""Fine-tunes Whisper on recordings. TensorBoard plays one of them beside its transcript.

accelerate launch examples/whisper.py --data recordings

The folder has WAV files of 16 kHz, one channel and 16 bits, and a metadata.csv with the columns file_name and text.
"""

import csv
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import trainer

RATE = 16_000


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/whisper")
    data: Path = Path("recordings")
    """The folder of recordings."""
    model: str = "openai/whisper-tiny"
    """A Whisper model's Hub name or folder."""
    language: str | None = None
    """That of the recordings, for a multilingual model."""
    batch_size: int = 8
    lr: float = 1e-5
    eval_every: int = 100


def samples_of(path):
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise trainer.InputError(f"{path} is of another format. Convert it: ffmpeg -i IN -ar {RATE} -ac 1 OUT.wav")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


@dataclass
class Collator:
    processor: WhisperProcessor
    """A collator's processor or tokenizer is saved with the model."""

    def __call__(self, rows):
        batch = self.processor.feature_extractor(
            [samples_of(row["path"]) for row in rows], sampling_rate=RATE, return_tensors="pt"
        )
        texts = self.processor.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        labels = texts["input_ids"].masked_fill(texts["attention_mask"] == 0, -100)
        # The model puts the start token before the labels itself.
        return {"input_features": batch["input_features"], "labels": labels[:, 1:].contiguous()}


def build(config):
    with open(config.data / "metadata.csv", encoding="utf-8-sig", newline="") as file:
        rows = [{"path": config.data / row["file_name"], "text": row["text"]} for row in csv.DictReader(file)]
    spoken = {"language": config.language, "task": "transcribe"} if config.language else {}
    processor = WhisperProcessor.from_pretrained(config.model, **spoken)
    model = WhisperForConditionalGeneration.from_pretrained(config.model, use_safetensors=True)
    model.generation_config.update(**spoken)
    held = max(len(rows) // 10, 1)

    def preview(model, batch):
        tokens = model.generate(batch["input_features"][:1], max_new_tokens=batch["labels"].shape[1])
        heard = processor.batch_decode(tokens, skip_special_tokens=True)[0]
        return {"recording": (samples_of(rows[0]["path"]), RATE), "transcript": f"{heard}\n{rows[0]['text']}"}

    return trainer.Task(
        model=model, train_data=rows[held:], val_data=rows[:held], collate=Collator(processor), preview=preview
    )


if __name__ == "__main__":
    trainer.main(build, Settings)
