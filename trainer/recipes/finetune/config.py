import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainer import InputError
from trainer.recipes.kit import FIXED, FREE, SHAPE, TextDataConfig, flag

OF_GRPO = ("reward", "answer_pattern", "group_size", "answer_tokens", "kl_weight")
OF_LORA = ("lora_alpha", "rslora", "dora", "train_whole")
_ONLY_FOR = {
    "beta": ("dpo",),
    **dict.fromkeys(OF_GRPO, ("grpo",)),
    "prompt_column": ("sft", "dpo", "reward", "grpo"),
    "messages_column": ("sft", "dpo", "reward", "grpo"),
    "response_column": ("sft", "grpo"),
    "text_column": ("sft", "classify"),
    "pair_column": ("classify",),
    "label": ("classify",),
}


@dataclass(kw_only=True)
class FinetuneConfig(TextDataConfig):
    """Fine-tune a Hugging Face model on conversations, text, preferences, rewards or classes."""

    out: Path = Path("runs/finetune")
    batch_size: int = 8
    """Examples in a step, over all processes and micro-batches."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate; by default, for LoRA and in full: sft 2e-4 and 2e-5, dpo 2e-5 and 1e-6, classify 1e-3
    and 5e-5, reward 2e-4 and 1e-5, grpo 5e-5 and 1e-6."""
    weight_decay: float = 0.0
    """The weight decay of parameters of two or more dimensions."""
    log_every: int = 10
    """Steps between log points. The last step always logs, evaluates and saves."""
    shuffle_window: int = 2000
    """Rows of a stream that are shuffled at a time, over all lanes."""
    model: str | None = field(default=None, metadata=FREE | SHAPE)
    """A language model's Hub name or folder. A resume compares the weights behind it."""
    revision: str | None = field(default=None, metadata=FREE)
    """A branch, tag or commit of --model. A run keeps to the commit that it began with."""
    objective: Literal["sft", "dpo", "classify", "reward", "grpo"] = field(default="sft", metadata=FIXED | SHAPE)
    """sft learns the answers, dpo prefers `chosen` to `rejected`, reward learns to score those, grpo learns from the
    rewards of its own answers, and classify learns the labels of each text or pair."""
    beta: float = 0.1
    """For dpo: the higher, the closer the model stays to the one that it started from."""
    reward: str | None = None
    """For grpo: FILE.py:function, which takes an answer and its row; or a run of --objective reward. By default an
    answer gets 1 if it is the data's own."""
    answer_pattern: str | None = None
    """For grpo: compare what this regular expression finds last in an answer and in the data's own."""
    group_size: int = 8
    """For grpo: the answers that are sampled for each prompt."""
    answer_tokens: int = 256
    """For grpo: an answer is cut off after this many tokens."""
    kl_weight: float = 0.04
    """For grpo: the weight of the divergence from the model that it started from; 0 spares that model's pass."""
    method: Literal["lora", "full"] = field(default="lora", metadata=FIXED | SHAPE)
    """Train a LoRA adapter, or all the weights."""
    lora_rank: int = field(default=8, metadata=FIXED | SHAPE)
    """The rank of each adapter."""
    lora_alpha: float | None = field(default=None, metadata=FIXED | SHAPE)
    """An adapter's output is scaled by this over the rank; by default twice the rank."""
    rslora: bool = field(default=False, metadata=FIXED | SHAPE)
    """Scale by alpha over the root of the rank."""
    dora: bool = field(default=False, metadata=FIXED | SHAPE)
    """Train each adapted row's length apart from its direction."""
    train_whole: tuple[str, ...] = field(default=(), metadata=FIXED | SHAPE)
    """Names of modules that are trained whole and saved with the adapter, such as norm or lm_head."""
    lora_dropout: float = 0.0
    """The share of the adapter's inputs that are dropped in training."""
    lora_targets: tuple[str, ...] = field(default=(), metadata=FIXED | SHAPE)
    """Names of the layers that get an adapter; by default every linear layer of the blocks."""
    base_dtype: Literal["fp32", "bf16"] | None = field(default=None, metadata=FIXED | SHAPE)
    """The type of LoRA's frozen weights; by default bf16 on a GPU that computes in it, and else fp32."""
    quantize: Literal["nf4"] | None = field(default=None, metadata=FIXED | SHAPE)
    """Hold the blocks' frozen weights in 4 bits (QLoRA)."""
    context: int = field(default=1024, metadata=FIXED)
    """Longer rows are cut to this many tokens, and dropped if no target is left."""
    prompt_column: str | None = field(default=None, metadata=FIXED)
    """The column of prompts, if it has no usual name."""
    response_column: str | None = field(default=None, metadata=FIXED)
    """The column of answers, beside --prompt-column."""
    messages_column: str | None = field(default=None, metadata=FIXED)
    """The column of conversations, if it has no usual name."""
    text_column: str | None = field(default=None, metadata=FIXED)
    """The column of plain texts, or for classify of the texts to label."""
    pair_column: str | None = field(default=None, metadata=FIXED)
    """For classify: the second text of a pair."""
    label: str | None = field(default=None, metadata=FIXED)
    """For classify: the column of classes."""

    _recipe = "finetune"

    @property
    def _half_precisions(self) -> tuple[str, ...]:
        """A model that was pretrained in bf16 may have activations beyond fp16's range."""
        return ("bf16",)

    def __post_init__(self) -> None:
        if (self.objective, self.monitor) == ("grpo", "loss"):  # its loss says nothing of the answers
            self.monitor = "reward"

    @property
    def scores_texts(self) -> bool:
        """It has a head of its own, and generates nothing."""
        return self.objective in ("classify", "reward")

    @property
    def has_a_reference(self) -> bool:
        return self.objective == "dpo" or (self.objective == "grpo" and self.kl_weight > 0)

    def _is_set(self, name: str) -> bool:
        return getattr(self, name) not in (getattr(FinetuneConfig, name), [])

    def validate(self) -> None:
        super().validate()
        self._at_least(0, "kl_weight")
        self._at_least(1, "lora_rank", "answer_tokens")
        self._at_least(2, "context", "group_size")
        self._fraction("lora_dropout")
        if self.model is None:
            raise InputError("--model is missing. Give one such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder")
        if not 0 < self.beta < math.inf:
            raise InputError(f"--beta must be a number above 0, not {self.beta}")
        for name, objectives in _ONLY_FOR.items():
            if self.objective not in objectives and getattr(self, name) != getattr(FinetuneConfig, name):
                raise InputError(f"{flag(name)} applies to --objective {' and '.join(objectives)} only. Drop the flag")
        if self.reward and self.answer_pattern:
            raise InputError("--reward and --answer-pattern both give the reward. Drop one of them")
        if self.objective == "sft" and (self.prompt_column is None) != (self.response_column is None):
            raise InputError("--prompt-column and --response-column go together. Give both")
        if sum(map(bool, (self.prompt_column, self.messages_column, self.text_column))) > 1:
            raise InputError("give only one of --prompt-column, --messages-column and --text-column")
        if self.method == "full" and (self.lora_targets or self.lora_dropout or self.base_dtype == "bf16"):
            raise InputError("--lora-targets, --lora-dropout and --base-dtype do not apply to --method full. Drop them")
        for name in filter(self._is_set, OF_LORA) if self.method == "full" else ():
            raise InputError(f"{flag(name)} does not apply to --method full. Drop the flag")
        if self.lora_alpha is not None and not 0 < self.lora_alpha < math.inf:
            raise InputError(f"--lora-alpha must be a number above 0, not {self.lora_alpha}")
        if self.dora and self.quantize:
            raise InputError(
                "--dora reads the frozen weights in every step, and --quantize packs them. Drop one of them"
            )
        if self.method == "full" and self.quantize:
            raise InputError(
                "--quantize applies to LoRA's frozen weights, and --method full has none. Drop one of them"
            )


CONFIG = FinetuneConfig
