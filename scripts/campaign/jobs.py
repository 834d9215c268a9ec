"""What the campaign trains: each recipe and the examples, so small that a run takes a second or two."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent
_SHORT = "--steps 18 --batch-size 8 --micro-batch-size 2 --log-every 2 --eval-every 6 --save-every 4"
_GPT = "lm --layers 1 --width 16 --context 16 --dropout 0.2 --ema 0.9 --shuffle-window 50"


@dataclass(frozen=True)
class Job:
    script: str
    flags: str = ""
    """{data} stands for the folder of `write_data`, and {server} for its URL."""
    same_bits: bool = False

    @property
    def is_recipe(self) -> bool:
        return self.script.startswith("scripts/")

    @property
    def has_a_server(self) -> bool:
        return "{server}" in self.flags

    def words(self, data: Path, server: str) -> list[str]:
        flags = [word.format(data=data, server=server) for word in self.flags.split()]
        return [str(ROOT / self.script), *flags, *_SHORT.split(), *(["--same-bits"] if self.same_bits else [])]


JOBS = {
    "lm": Job("scripts/train.py", f"{_GPT} --data {{data}}/squares.jsonl"),
    "lm with --same-bits": Job("scripts/train.py", f"{_GPT} --data {{data}}/squares.jsonl", same_bits=True),
    "lm streamed": Job("scripts/train.py", f"{_GPT} --data {{data}}/shards --streaming"),
    "lm from a server": Job("scripts/train.py", f"{_GPT} --data {{server}}/shards/{{{{0..3}}}}.jsonl --streaming"),
    # On fewer pixels, or at the usual rate, a change of 1e-7 in the first weights moves this net's loss by 0.02.
    "image": Job("scripts/train.py", "image --data {data}/pictures --width 6 --size 24 --lr 1e-3"),
    "tabular": Job("scripts/train.py", "tabular --data {data}/table.csv --label kind --width 8"),
    "finetune": Job("scripts/train.py", "finetune --model {data}/llama --data {data}/sums.jsonl --lora-dropout 0.1"),
    "classifier": Job("examples/classifier.py", "--val-rows 60"),
    "contrastive": Job("examples/contrastive.py", "--val-rows 16"),
    "distillation": Job("examples/distillation.py", "--val-rows 16"),
    "gan": Job("examples/gan.py", "--val-rows 16"),
    "mapped_stream": Job("examples/mapped_stream.py", "--files {data}/texts/*.txt --val-rows 8"),
    "mixture": Job("examples/mixture.py", "--val-rows 8"),
    "unfreezing": Job("examples/unfreezing.py", "--unfreeze-every 5 --val-rows 16"),
}


def write_data(folder: Path) -> None:
    from PIL import Image

    draw = random.Random(0)
    squares = [json.dumps({"text": f"{n} squared is {n * n}"}) + "\n" for n in range(160)]
    files = {"squares.jsonl": "".join(squares)} | {f"shards/{n}.jsonl": "".join(squares[n::4]) for n in range(4)}
    files |= {f"texts/{n}.txt": "\n\n".join("".join(squares[at : at + 4]) for at in range(n, 150, 4)) for n in range(4)}
    files["sums.jsonl"] = "".join(json.dumps({"prompt": f"{n}+1", "completion": f"{n + 1}"}) + "\n" for n in range(40))
    points = [(draw.random(), draw.choice("abc")) for _ in range(80)]
    files["table.csv"] = "size,shape,kind\n" + "".join(f"{x:.3f},{shape},{x > 0.5}\n" for x, shape in points)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for number in range(40):
        (kind := folder / "pictures" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (8, 8), draw.randbytes(192)).save(kind / f"{number}.png")
    _write_llama(folder / "llama")


def _write_llama(folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    plain.pre_tokenizer, plain.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<end>").save_pretrained(folder)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    settings = transformers.LlamaConfig(vocab_size=257, bos_token_id=None, eos_token_id=256, **shape)
    transformers.LlamaForCausalLM(settings).save_pretrained(folder)
