"""The tasks of a model that generates: --objective sft, dpo and grpo."""

from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.finetune import base, foreign, reference
from trainer.recipes.finetune.adapter import assembled
from trainer.recipes.finetune.chat.additions import PLAIN_TEMPLATE
from trainer.recipes.finetune.chat.layout import Layout, has_preferences
from trainer.recipes.finetune.chat.template import make_room
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.data import SURVEYED_ROWS, features_in, load_data
from trainer.recipes.finetune.examples import ChatEncoder, Pair, PairEncoder, marked_text
from trainer.recipes.finetune.grpo.loss import GroupLoss
from trainer.recipes.finetune.grpo.prompts import PromptEncoder, WithSeed, load_prompts
from trainer.recipes.finetune.grpo.rewards import matching_for, reward_for
from trainer.recipes.finetune.grpo.rollouts import Rollouts
from trainer.recipes.finetune.layers import Layers, untrained_among, unused_layers
from trainer.recipes.finetune.predictor import KIND, ChatPredictor, Facts
from trainer.recipes.finetune.preference import AdapterReference, PreferenceBatches, collate_pairs, without_dropout
from trainer.recipes.finetune.step import hints_for
from trainer.recipes.kit import (
    Earlier,
    Hints,
    RecipeTask,
    Sampling,
    Source,
    Splits,
    choose_batches,
    count_targets,
    from_pretrained,
    listing,
    read_recipe,
    say,
    tallies,
)


def build(config: FinetuneConfig, splits: Splits, earlier: Earlier | None) -> RecipeTask:
    converses = any(not Layout.of_source(source, config).is_plain for source in splits.train.values() or splits.all)
    if earlier and config.objective == "dpo":  # preferences as plain text leave a chat model a chat model
        converses |= Facts.of(read_recipe(earlier.assets)).converses
    origin = reference.origin_of(config.init_from) if config.has_a_reference else None
    facts = Facts(converses, started_from=origin)
    if is_resumed := bool(earlier and earlier.is_resumed):
        assert earlier
        saved = Facts.of(read_recipe(earlier.assets))
        facts = replace(saved, started_from=saved.started_from and (origin or saved.started_from))  # it may have moved
    tokenizer = _tokenizer(config, earlier)
    with base.reading(config, for_training=True):
        model = _base(config, tokenizer, facts)
    bare = ChatPredictor(config, model, tokenizer, facts)
    if facts.own_reader:
        say(facts.own_reader.remark)
    elif converses and not is_resumed:
        _fit_the_template(bare, config, splits)
    if not is_resumed:
        facts.layers = _layers_of(bare, splits, earlier)
    predictor = ChatPredictor(config, assembled(model, config, facts.layers, trains=True), tokenizer, facts)
    if facts.started_from and config.method == "lora":
        kept = reference.saved_adapter(earlier.assets) if earlier and is_resumed else None
        predictor.first_adapter = kept or reference.adapter_at(facts.started_from)
    task = task_for(predictor, config, splits, for_training=True)
    if config.objective == "grpo":
        say(f"{config.group_size} answers of up to {config.answer_tokens} tokens are sampled for each prompt")
    else:
        _describe(task, predictor, splits)
    return task


def _tokenizer(config: FinetuneConfig, earlier: Earlier | None) -> Any:
    tokenizer = from_pretrained("AutoTokenizer", config.model or "", revision=base.hub_revision(config))
    if tokenizer.eos_token_id is None:
        raise InputError(
            f"the tokenizer of {config.model} has no end token, so the model could never stop. Choose another model, "
            "or for an encoder --objective classify"
        )
    own = from_pretrained("AutoTokenizer", earlier.assets) if earlier else tokenizer
    if (
        not earlier
        and foreign.is_foreign(first := config.init_from)
        and Path(first or "", "tokenizer_config.json").exists()
    ):
        own = from_pretrained("AutoTokenizer", first or "")
    tokenizer.chat_template = own.chat_template or PLAIN_TEMPLATE
    return tokenizer


def _base(config: FinetuneConfig, tokenizer: Any, facts: Facts) -> Any:
    model = base.load_base(config, KIND)
    if config.method == "full" and not facts.own_reader and (added := base.fit_embedding(model, tokenizer)):
        say(f"the embedding gets {added} more row(s), for tokens that only the tokenizer had")
    return model


def _layers_of(bare: ChatPredictor, splits: Splits, earlier: Earlier | None) -> Layers | None:
    """An adapter from --init-from keeps the layers that it has."""
    config, tokenizer, used = bare.config, bare.tokenizer, set[int]()
    if (adapter := foreign.settings_of(config)) or config.method == "full":
        return Layers(adapter=adapter, unused=unused_layers(bare.base, tokenizer))
    for source in splits.train.values():
        rows = _encoder(bare, config, source)(islice(source.rows(), SURVEYED_ROWS // 4), source.tally(quiet=True))
        examples = (example for row in rows for example in (row if isinstance(row, Pair) else [row]))
        used.update(*(example.tokens.tolist() for example in examples))
    untrained = untrained_among(used & tokenizer.added_tokens_decoder.keys(), bare.base)
    layers = (
        Layers.of(read_recipe(earlier.assets)) if earlier else Layers(unused_layers(bare.base, tokenizer), untrained)
    )
    if lacking := [token for token in untrained if not layers or token not in layers.untrained_tokens]:
        raise InputError(
            f"{config.model} was never trained on {listing(tokenizer.convert_ids_to_tokens(lacking))}, and the adapter "
            "of --init-from has no rows for that. Export it with --merge, and give the result as --model"
        )
    if untrained:
        names = listing(tokenizer.convert_ids_to_tokens(untrained))
        say(f"the model was never trained on {names}, so those rows of the embedding and the head are trained too")
    return layers


def _fit_the_template(predictor: ChatPredictor, config: FinetuneConfig, splits: Splits) -> None:
    predictor.template.require_a_turn(config.model or "")
    found = [features_in(source, Layout.of_source(source, config), config.streaming) for source in splits.all]
    predictor.template, added = make_room(predictor.template, set().union(*found))
    if added:
        say(
            f"the chat template has no place for {listing(added)}, so they are written into the messages' text. "
            "The template that is saved with the model does the same"
        )


def task_for(
    predictor: ChatPredictor, config: FinetuneConfig, splits: Splits, for_training: bool = False
) -> RecipeTask:
    if config.objective == "dpo" and not for_training and not any(map(has_preferences, splits.all)):
        config = replace(config, objective="sft")  # such a model is also scored on plain answers
    if config.objective == "grpo" and config.data is None:
        config = replace(config, objective="sft")
    if config.objective == "grpo":
        return _grpo_task(predictor, config, splits, for_training)
    try:
        train_data, val_data = load_data(splits, partial(_encoder, predictor, config), config)
    except InputError as error:
        if for_training or "give --objective dpo" not in str(error):
            raise
        raise InputError(
            f"{str(error).partition('. ')[0]}. Only a DPO run or its adapter has the reference that pairs are "
            "scored by. Give rows with one answer"
        ) from error
    context = min(config.context, predictor.longest)
    batches = choose_batches(predictor.base, context)
    task = RecipeTask(
        config=config,
        model=predictor.model,
        train_data=train_data,
        val_data=val_data,
        loss=batches,
        collate=batches.collate,
        count=count_targets,
        preview=partial(_preview, predictor),
        show=partial(marked_text, tokenizer=predictor.tokenizer),
        assets=predictor.save,
        save_frozen=config.method != "lora",
        hints=hints_for(config, predictor.model, batches),
    )
    if config.objective == "sft":
        return task
    start = _reference(predictor, config, for_training)
    return replace(
        task,
        loss=PreferenceBatches(batches, start, config.beta),
        collate=partial(collate_pairs, batches),
        count=None,
        frozen={"reference": start} if config.method == "full" else {},
    )


def _grpo_task(predictor: ChatPredictor, config: FinetuneConfig, splits: Splits, for_training: bool) -> RecipeTask:
    train_data, val_data = load_prompts(splits, partial(_encoder, predictor, config), config)
    batches = choose_batches(predictor.base, min(config.context + config.answer_tokens, predictor.longest))
    start = _reference(predictor, config, for_training)
    reward, fingerprint = reward_for(config, predictor, for_training)
    rollouts = Rollouts(predictor, config, batches, reward)
    return RecipeTask(
        config=config,
        model=predictor.model,
        train_data=train_data,
        val_data=val_data,
        transform=WithSeed(greedy=False),
        val_transform=WithSeed(greedy=True),
        collate=list,
        rollout=rollouts,
        loss=GroupLoss(batches, start, config.kl_weight),
        count=count_targets,
        frozen={"reference": start} if isinstance(start, nn.Module) else {},
        preview=rollouts.preview,
        show=lambda prompt: predictor.text(prompt.tokens.tolist()),
        assets=predictor.save,
        save_frozen=config.method != "lora",
        # No further fast paths: where a group's rewards are equal, their trial would compare gradients of 0.
        hints=Hints(shapes_vary=True, fingerprints={"reward": fingerprint}),
    )


def _reference(predictor: ChatPredictor, config: FinetuneConfig, for_training: bool) -> Any:
    if for_training:
        without_dropout(predictor.model)
    if not config.has_a_reference:
        return None
    if config.method == "lora":
        return AdapterReference(predictor.model, dict(predictor.first_adapter))
    longest = config.context + config.answer_tokens * (config.objective == "grpo")
    choose_batches(start := _first_model(predictor, config, for_training), min(longest, predictor.longest))
    return start


def _first_model(predictor: ChatPredictor, config: FinetuneConfig, for_training: bool) -> nn.Module:
    def make() -> nn.Module:
        model = base.load_base(config, KIND)
        if origin := predictor.facts.started_from:
            base.fit_embedding(model, predictor.tokenizer)
            reference.load_into(model, origin)
        elif base.vocabulary_of(model) != base.vocabulary_of(predictor.base):
            raise InputError(
                f"the tokenizer of {config.model} has tokens that its embedding lacks, so the reference does not know "
                "them. Teach them with --objective sft first, and give that run as --init-from"
            )
        return model

    if not for_training:
        base.require_the_same_base(config)
    with base.reading(config, for_training):
        return make()


def _encoder(predictor: ChatPredictor, config: FinetuneConfig, source: Source) -> ChatEncoder:
    context, vocabulary = min(config.context, predictor.longest), base.vocabulary_of(predictor.base)
    common = predictor.template, Layout.of_source(source, config), context, vocabulary
    if config.objective == "grpo":
        return PromptEncoder(*common, matching=matching_for(config, predictor))
    return PairEncoder(*common) if config.objective == "dpo" else ChatEncoder(*common, predictor.facts.own_reader)


def _describe(task: Any, predictor: ChatPredictor, splits: Splits) -> None:
    config = task.config
    encoders = {source: _encoder(predictor, config, source) for source in splits.all}
    for source, encoder in encoders.items() if config.streaming else ():  # indexed data is counted whole
        tally = source.tally(quiet=True)
        if encoder(islice(source.rows(), SURVEYED_ROWS // 10), tally) and tally.counts:
            say(f"in the first rows of {source.name}: {tallies(tally.counts)}")
    how = "packed" if task.loss.packed else "padded (this model cannot take packed ones)"
    say(
        f"batches are {how}, rows cut at {min(config.context, predictor.longest)} tokens. "
        "What stands between ⟦ and ⟧ is learnt:"
    )
    for name, source in splits.train.items():
        rows = encoders[source].by_row(islice(source.rows(), 100), source.tally(quiet=True))
        shown = "\n".join(map(task.show, next(rows, []))) or "(none of the first rows has a target)"
        say(f"{name}: {shown}" if name else shown)


def _preview(predictor: ChatPredictor, model: Any, batch: dict[str, Tensor]) -> dict[str, str]:
    """The answer to the first validation prompt, for no longer than the true one, so that it fits the context."""
    inputs, first = batch["inputs"], int(batch["at"][0]) + 1
    length = int((batch["grid"][0] > 0).sum()) + 1 if "grid" in batch else int(batch["real"][0].sum())
    prompt, sampling = inputs[0, :first].tolist(), Sampling(min(48, length - first + 1), temperature=0)
    (answer,) = predictor.answers([prompt], sampling, model, inputs.device)
    return {"sample": predictor.text(prompt + answer.tokens)}
