"""Generated data with the shapes of the benchmarks' own, and a small untrained language model. None needs a network."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image


def write_data(folder: Path) -> Path:
    for name in ("cifar10", "gsm8k"):
        (folder / name).mkdir(parents=True)
    draw = np.random.default_rng(0)
    words = ["".join(map(chr, draw.integers(97, 123, length))) for length in draw.integers(2, 9, 500)]
    lines = (" ".join(draw.choice(words, 8)) for _ in range(20_000))
    (folder / "tinyshakespeare.txt").write_text("\n".join(lines))
    sums = (
        {"question": f"What is {a} times {b}?", "answer": f"{a} times {b} is {a * b}. " * 8}
        for a, b in draw.integers(99, size=(2000, 2))
    )
    (folder / "gsm8k" / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums))
    rows = (f"{'abc'[kind]},{kind + draw.normal():.3f},{draw.normal():.3f}" for kind in draw.integers(3, size=2000))
    (folder / "penguins.csv").write_text("\n".join(["species,length,weight", *rows]))
    _write_pictures(folder / "cifar10" / "train-0.parquet", draw)
    return folder


def _write_pictures(path: Path, draw: np.random.Generator) -> None:
    import datasets

    def picture(label: int) -> dict[str, bytes]:
        pixels = draw.integers(0, 120, (32, 32, 3), np.uint8) + np.uint8(12 * label)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        return {"bytes": file.getvalue()}

    datasets.disable_progress_bars()
    labels = draw.integers(10, size=10_000).tolist()
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(10)})
    datasets.Dataset.from_dict({"img": list(map(picture, labels)), "label": labels}, features).to_parquet(path)


def write_language_model(folder: Path) -> Path:
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    transformers.logging.disable_progress_bar()
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.set_seed(0)
    settings = transformers.LlamaConfig(vocab_size=len(alphabet), eos_token_id=len(alphabet) - 1, **sizes)
    transformers.LlamaForCausalLM(settings).save_pretrained(folder)
    return folder
