"""Generated data and tiny pretrained models for the recipes."""

import io
import json
import random

import numpy as np
from PIL import Image

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COLOURS = {"blue": (30, 30, 220), "green": (30, 200, 30), "red": (220, 30, 30)}


def sentences(count, seed=0):
    draw = random.Random(seed)
    words = ["the", "loop", "resumes", "every", "step", "with", "its", "own", "seed", "and", "rows", "in", "order"]
    return [" ".join(draw.choices(words, k=draw.randint(2, 9))) + f" {number}." for number in range(count)]


def text_file(path, count=400):
    path.write_text("\n".join(sentences(count)) + "\n")
    return path


def jsonl_file(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sums_file(path, count=40):
    return jsonl_file(
        path, [{"question": f"{n} plus {n % 7}?", "answer": "so " * (n % 4) + str(n + n % 7)} for n in range(count)]
    )


def picture(colour, seed, size=(16, 16)):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    return Image.fromarray((noise + COLOURS[colour]).clip(0, 255).astype(np.uint8))


def png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def image_folder(root, each=12, colours=tuple(COLOURS), seed=0):
    for colour in colours:
        (root / colour).mkdir(parents=True)
        for number in range(each):
            picture(colour, seed + number).save(root / colour / f"{number}.png")
    return root


def table_rows(count=60):
    draw = random.Random(0)
    kinds = [("Müller", 1.5), ("007", 4.25), ("Zoë, Jr", 7.75)]
    return [["kind", "length", "weight", "site"]] + [
        [kind, f"{centre + draw.random():.2f}", str(draw.randint(900, 5000)), draw.choice(["NA", "EU", "None"])]
        for kind, centre in (kinds[number % 3] for number in range(count))
    ]


def table_file(path, rows=None, separator=",", end="\n", encoding="utf-8"):
    def quoted(cell):
        return f'"{cell}"' if separator in cell else cell

    text = "".join(separator.join(map(quoted, row)) + end for row in rows or table_rows())
    path.write_bytes(text.encode(encoding))
    return path


def tiny_tokenizer(template=CHATML):
    """Bytes, with the end of a turn as both the EOS and the pad token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def tiny_language_model(folder, kind="Llama", template=CHATML, vocabulary=258):
    import torch
    import transformers

    shapes = {
        "Llama": {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2},
        "Qwen3Moe": {
            "hidden_size": 16,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "moe_intermediate_size": 8,
            "num_experts": 4,
            "num_experts_per_tok": 2,
        },
        "GPT2": {"n_embd": 48, "n_head": 4},
        "Bloom": {"hidden_size": 48, "n_head": 4},
    }
    settings = getattr(transformers, f"{kind}Config")(
        vocab_size=vocabulary,
        num_hidden_layers=2,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=257,
        **shapes[kind],
    )
    settings.initializer_range = 0.1
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder


def tiny_image_model(folder, kind="ResNet"):
    import torch
    import transformers

    vit = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    shapes = {
        "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        "ViT": vit | {"image_size": 32},
    }
    torch.manual_seed(0)
    settings = getattr(transformers, f"{kind}Config")(num_labels=7, **shapes[kind])
    transformers.AutoModelForImageClassification.from_config(settings).save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    processor |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def tiny_t5(folder):
    import torch
    import transformers

    sizes = {"vocab_size": 258, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    torch.manual_seed(0)
    settings = transformers.T5Config(**sizes, decoder_start_token_id=256, eos_token_id=257, pad_token_id=257)
    transformers.AutoModelForSeq2SeqLM.from_config(settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tiny_encoder(folder, kind="Bert"):
    """Without a pooler or a head, as a model from pretraining is saved."""
    import torch
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({w for s in sentences(50) for w in s.split()[:-1]})]
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    settings = getattr(transformers, f"{kind}Config")(
        vocab_size=len(words), max_position_embeddings=24, pad_token_id=0, initializer_range=0.2, **sizes
    )
    transformers.AutoModelForMaskedLM.from_config(settings).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return folder


def preferences_file(path, count=24):
    rows = [
        {"prompt": f"{n} plus 1?", "chosen": str(n + 1), "rejected": "no idea" + "!" * (n % 3)} for n in range(count)
    ]
    return jsonl_file(path, rows)


def labelled_file(path, count=60, pairs=False):
    """The class is the first word."""
    kinds = ("loop", "seed", "step")
    rows = [{"text": f"{kinds[n % 3]} {text}", "label": kinds[n % 3]} for n, text in enumerate(sentences(count))]
    return jsonl_file(path, [row | {"text_pair": "in order"} for row in rows] if pairs else rows)


def tagged_file(path, count=60):
    """Each word is tagged by its first letter."""
    rows = (sentence.split()[:-1] for sentence in sentences(count))
    return jsonl_file(path, [{"tokens": row, "ner_tags": ["XO"[word < "m"] for word in row]} for row in rows])


def tiny_whisper(folder):
    """It hears a second at most."""
    import torch
    import transformers
    from tokenizers import pre_tokenizers

    vocabulary = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|startoftranscript|>", "<|notimestamps|>"]})
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    settings = transformers.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **{f"{kind}_token_id": tokenizer.eos_token_id for kind in ("pad", "bos", "eos")},
        decoder_start_token_id=tokenizer.convert_tokens_to_ids("<|startoftranscript|>"),
        vocab_size=len(tokenizer),
        d_model=16,
        num_mel_bins=16,
        begin_suppress_tokens=None,
        max_source_positions=50,
        max_target_positions=32,
    )
    torch.manual_seed(0)
    transformers.WhisperForConditionalGeneration(settings).save_pretrained(folder)
    return folder


def recordings(folder, count=30):
    """Tones, each with its pitch in words."""
    import wave

    folder.mkdir()
    for number in range(count):
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(
                (9000 * np.sin(np.arange(4000 + 100 * number) * (1 + number % 3) / 9)).astype("<i2").tobytes()
            )
    rows = (f"{number}.wav,{['low', 'middle', 'high'][number % 3]}\n" for number in range(count))
    (folder / "metadata.csv").write_text("file_name,text\n" + "".join(rows))
    return folder
