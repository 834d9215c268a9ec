"""The config with which GPT-NeoX computes what our GPT does, and our tokenizer as a stock one."""

from pathlib import Path

from trainer.recipes.kit import require, transformers
from trainer.recipes.lm.predictor import LMPredictor

_SEPARATOR = "<|endoftext|>"


def save(predictor: LMPredictor, folder: Path) -> None:
    config, ours, library = predictor.config, predictor.tokenizer, transformers("--format transformers")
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
        split_special_tokens=True,
        model_max_length=config.context,
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
