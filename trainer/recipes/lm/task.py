from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from trainer import InputError, deferred_init
from trainer.recipes.kit import (
    IGNORED,
    Earlier,
    Hints,
    RecipeTask,
    Sampling,
    Splits,
    inherited,
    listing,
    open_splits,
    read_recipe,
)
from trainer.recipes.lm import data
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.predictor import LMPredictor
from trainer.recipes.lm.tokenizers import Characters, Pretrained, Tokenizer, saved_tokenizer


def build(config: LMConfig, earlier: Earlier | None = None) -> RecipeTask:
    config = replace(config, data=config.data or data.standard_library())
    splits = open_splits(config, "text", by_line=config.lines)
    if earlier and (recipe := inherited(config, earlier)):
        name, tokenizer = recipe["settings"]["tokenizer"], saved_tokenizer(earlier.assets, recipe)
        if config.tokenizer not in (None, name):
            raise InputError(f"the weights were trained with --tokenizer {name}. Drop --tokenizer {config.tokenizer}")
    else:
        name = config.tokenizer or ("byte" if config.streaming else "char")
        tokenizer = _new_tokenizer(name, splits, config)
        if earlier and len(splits.train) > 1:
            tokenizer = _with_the_runs_characters(
                tokenizer, saved_tokenizer(earlier.assets, read_recipe(earlier.assets))
            )
    config = _with_usual_rates(replace(config, tokenizer=name))
    with deferred_init():
        predictor = LMPredictor(config, tokenizer)
    return task_for(predictor, config, splits)


def task_for(predictor: LMPredictor, config: LMConfig, splits: Splits | None = None) -> RecipeTask:
    splits = splits or open_splits(config, "text", by_line=config.lines)
    train_data, val_data = data.load_data(splits, predictor.tokenizer, config)
    return RecipeTask(
        config=config,
        model=predictor.model,
        train_data=train_data,
        val_data=val_data,
        loss=loss,
        transform=None if config.lines or config.streaming else data.Shifted(config.context, config.seed),
        val_transform=data.Unchanged(),
        collate=data.Collate(1),
        count=data.count_targets,
        preview=partial(_preview, predictor),
        show=lambda tokens: predictor.tokenizer.decode(tokens.tolist()),
        assets=predictor.save,
        flops=_flops(predictor.model, config),
        hints=Hints(
            tokens=config.context,
            suits_compiling=config.arch == "gpt",  # the compiler does not trace an LSTM
            collate_of_one_shape=data.Collate(config.context),
            uses_every_parameter=True,
        ),
    )


def loss(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"loss": model(batch["inputs"], targets=batch["targets"])}


def _with_usual_rates(config: LMConfig) -> LMConfig:
    optimizer = config.optimizer or ("fast-muon" if config.arch == "gpt" else "adamw")
    if optimizer != "fast-muon":
        return replace(config, optimizer=optimizer, lr=config.lr or 3e-3, schedule=config.schedule or "cosine")
    # The spectral norm of a step grows with the root of the width.
    lr = round(1e-2 * min(1, 128 / config.width) ** 0.5, 4)
    return replace(config, optimizer=optimizer, lr=config.lr or lr, schedule=config.schedule or "trapezoid")


def _new_tokenizer(name: str, splits: Splits, config: LMConfig) -> Tokenizer:
    if name == "char":
        found = set().union(*(data.characters_in(source, config) for source in splits.all))
        return Characters("".join(sorted(found)) or " ")
    return Tokenizer() if name == "byte" else Pretrained(name)


def _with_the_runs_characters(new: Tokenizer, saved: Tokenizer) -> Tokenizer:
    """A resume may add a source or drop one, and the model's vocabulary stays."""
    if not (isinstance(new, Characters) and isinstance(saved, Characters)):
        return new
    if unknown := sorted(set(new.characters) - set(saved.characters)):
        raise InputError(
            f"the data now has characters that this run's vocabulary lacks: {listing(list(map(repr, unknown)))}. "
            "Nothing was changed. Take them out, or start a new run; --tokenizer byte takes any later source"
        )
    return saved


def _flops(model: nn.Module, config: LMConfig) -> float:
    """Six for each weight that multiplies, and attention over the whole context, as model FLOP/s are usually given."""
    named = model.named_parameters(remove_duplicate=False)
    weights = sum(p.numel() for name, p in named if p.ndim == 2 and name != "embedding.weight")
    attention = 12 * config.layers * config.width * config.context if config.arch == "gpt" else 0
    return 6 * weights + attention


def _preview(predictor: LMPredictor, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, str]:
    config, tokenizer, inputs = predictor.config, predictor.tokenizer, batch["inputs"]
    if config.lines:
        tries = (Sampling(min(config.context, 64), seed=seed) for seed in range(8))
        lines = (predictor.answers([[tokenizer.separator]], sampling, model, inputs.device)[0] for sampling in tries)
        return {"sample": "\n".join(tokenizer.decode(line.tokens) for line in lines)}
    prompt = inputs[0, : min(8, int((batch["targets"][0] != IGNORED).sum()))].tolist()
    (answer,) = predictor.answers([prompt], Sampling(128), model, inputs.device)
    return {"sample": tokenizer.decode(prompt + answer.tokens)}
