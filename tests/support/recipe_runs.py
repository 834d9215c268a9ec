"""A command for each recipe, with its data."""

import pytest
import samples
from data_files import tar_of

LM = "lm --layers 2 --width 32 --context 24 --dropout 0.1"
COMMANDS = {
    "gpt": f"{LM} --data text.txt",
    "lstm-lines": f"{LM} --data text.txt --arch lstm --lines",
    "gpt-stream": f"{LM} --data documents.jsonl --streaming --shuffle-window 30 --tokenizer llama",
    "image": "image --data pictures --width 8 --balance",
    "image-stream": "image --data pictures.tar --width 8 --streaming --shuffle-window 20",
    "pretrained": "image --data pictures --model resnet --lr 3e-3",
    "frozen": "image --data pictures --model vit --freeze-backbone --size 48 --lr 3e-2",
    "tabular": "tabular --data table.csv --label kind --lr 1e-2",
    "lora": "finetune --data sums.jsonl --model llama --lora-dropout 0.1 --lr 1e-2",
    "full-stream": "finetune --data sums.jsonl --model llama --method full --streaming --lr 1e-3",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    samples.text_file(folder / "text.txt")
    samples.jsonl_file(
        folder / "documents.jsonl", [{"id": n, "body": text} for n, text in enumerate(samples.sentences(200))]
    )
    samples.image_folder(folder / "pictures", 20)
    members = (
        (f"{n}.png", samples.png(samples.picture(c, n)), f"{n}.cls", c.encode())
        for n, c in enumerate([*samples.COLOURS] * 20)
    )
    (folder / "pictures.tar").write_bytes(tar_of(pair for four in members for pair in (four[:2], four[2:])))
    samples.table_file(folder / "table.csv")
    samples.sums_file(folder / "sums.jsonl")
    samples.tiny_language_model(folder / "llama")
    samples.tiny_image_model(folder / "resnet")
    samples.tiny_image_model(folder / "vit", "ViT")
    return folder
