"""The config with which GPT-NeoX computes what our GPT does, and our tokenizer as a stock one."""

from pathlib import Path

from trainer.recipes.kit import require, transformers
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.tokenizers import Tokenizer

_SEPARATOR = "<|endoftext|>"


def save_as_gpt_neox(config: LMConfig, ours: Tokenizer, folder: Path) -> None:
    library = transformers("--format transformers")
    ends = {"bos_token_id": ours.separator, "eos_token_id": ours.separator}
    library.GPTNeoXConfig(
        architectures=["GPTNeoXForCausalLM"],
        vocab_size=ours.size,
        hidden_size=config.width,
        intermediate_size=4 * config.width,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        max_position_embeddings=config.context,
        hidden_act="relu2",
        attention_bias=False,
        use_parallel_residual=False,
        tie_word_embeddings=False,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 1.0},
        **ends,
    ).save_pretrained(folder)
    save_tokenizer(config, ours, folder, config.context)


def save_tokenizer(config: LMConfig, ours: Tokenizer, folder: Path, longest: int | None) -> None:
    library, ends = transformers("a stock tokenizer"), {"bos_token_id": ours.separator, "eos_token_id": ours.separator}
    library.GenerationConfig(**ends, pad_token_id=ours.separator).save_pretrained(folder)

    tokenizers = require("tokenizers", "finetune", "--format transformers")
    inner = ours.in_tokenizers(tokenizers)
    if (separator := inner.id_to_token(ours.separator)) is None:
        inner.add_special_tokens([separator := _SEPARATOR])
    start = [separator] if config.lines else []
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*start, "$A"], pair=[*start, "$A", "$B"], special_tokens=[(separator, ours.separator)]
    )
    library.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token=separator,
        pad_token=separator,
        padding_side="left",
        split_special_tokens=not config.is_stock,  # `finetune` writes them into its texts
        model_max_length=longest,
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
