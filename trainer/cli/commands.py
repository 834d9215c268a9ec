"""The `trainer` command. Each subcommand imports what it needs, so that --help is quick."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import tyro
from tyro.conf import Positional

from trainer import __version__
from trainer.catalog import recipe_configs, recipe_part
from trainer.cli.arguments import parse, without_local_rank
from trainer.cli.early_stop import answering_stops
from trainer.cli.script import exit_after, run
from trainer.errors import InputError, require, suggestion
from trainer.messages import say, to_stderr

Which = Annotated[str | None, tyro.conf.arg(metavar="{last,best,STEP}")]
Json = Annotated[bool, tyro.conf.arg(name="json")]


@answering_stops()
def train_recipe(words: list[str], program: str = "trainer train") -> None:
    """Train a recipe, or resume it."""
    configs, words = recipe_configs(), without_local_rank(words)
    if (name := _chosen(words, {name: kind.__doc__ for name, kind in configs.items()}, program, "RECIPE")) is not None:
        config, mode = parse(configs[name], words[1:], f"{program} {name}")
        run(recipe_part(name, "task").build, config, mode)


def evaluate(
    run: Positional[Path],
    data: str | None = None,
    checkpoint: Which = None,
    encoding: str | None = None,
    separator: str | None = None,
    as_json: Json = False,
    val_rows: int | None = None,
    exact_match: bool = False,
    answer_pattern: str | None = None,
    max_tokens: int = 512,
    batch_size: int = 16,
) -> None:
    """Score a trained model on its own validation data, or on new data.

    Args:
        run: A run folder or an exported model.
        data: A file, folder, glob, URL or Hub dataset. By default the run's own validation data.
        checkpoint: last, best or a step. By default the final model, or else the newest checkpoint.
        encoding: The encoding of the data files; by default detected.
        separator: A table's separator; by default detected.
        as_json: Print JSON.
        val_rows: Score this many examples only.
        exact_match: Also generate each row's answer, and compare it with the data's.
        answer_pattern: A regular expression that finds what to compare in both, such as '#### (.+)' for GSM8K. It
            turns --exact-match on.
        max_tokens: The most tokens to generate for an answer.
        batch_size: Answers that are generated at once.
    """
    from trainer.cli.output import print_json, print_scores
    from trainer.predict.trained import load

    with to_stderr():
        scores = load(run, checkpoint).evaluate(
            data,
            encoding=encoding,
            separator=separator,
            val_rows=val_rows,
            exact_match=exact_match,
            answer_pattern=answer_pattern,
            max_tokens=max_tokens,
            batch_size=batch_size,
        )
    print_json(scores) if as_json else print_scores(scores)


def predict(
    run: Positional[Path],
    inputs: Positional[list[str]],
    checkpoint: Which = None,
    format: Literal["text", "jsonl", "csv"] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    max_tokens: int = 256,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int = 0,
    top_p: float = 1.0,
) -> None:
    """Label images, texts or table rows, or continue or answer prompts.

    Args:
        run: A run folder or an exported model.
        inputs: Image files or folders, tables, texts, or prompts.
        checkpoint: last, best or a step. By default the final model, or else the newest checkpoint.
        format: text, jsonl or csv. By default text for language models, and else jsonl.
        encoding: The encoding of the data files; by default detected.
        separator: A table's separator; by default detected.
        max_tokens: The most tokens to generate.
        temperature: The higher, the more varied the text; 0 always takes the likeliest token.
        top_k: Sample among this many likeliest tokens only.
        seed: The seed of the sampling.
        top_p: Sample among the likeliest tokens that have this much probability together.
    """
    if not inputs:
        raise InputError("there is nothing to predict. Give images, tables or prompts after the run folder")
    from trainer.cli.output import print_predictions
    from trainer.predict.trained import load

    with to_stderr():
        trained = load(run, checkpoint)
        sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        rows = trained.predict(*inputs, encoding=encoding, separator=separator, **sampling)
    print_predictions(rows, format, continues=trained._predictor.continues)


def export(
    run: Positional[Path],
    destination: Positional[Path],
    checkpoint: Which = None,
    merge: bool = False,
    format: Literal["onnx", "transformers"] | None = None,
    dtype: Literal["bf16"] | None = None,
) -> None:
    """Write a model that runs without this package, check it, and give it a model card.

    Args:
        run: A run folder or an exported model.
        destination: A new or empty folder.
        checkpoint: last, best or a step. By default the final model, or else the newest checkpoint.
        merge: For LoRA, write the base model with the adapter merged in.
        format: onnx for classifiers and table models, transformers for fine-tunes and the GPT. By default the form of
            the run's own model folder.
        dtype: bf16 stores the weights in 16 bits.
    """
    from trainer.predict.trained import load

    trained = load(run, checkpoint)
    say(f"the model of step {trained.step} is in {trained.export(destination, merge, format=format, dtype=dtype)}")


def serve(run: Positional[Path], port: int = 8000, host: str = "127.0.0.1", checkpoint: Which = None) -> None:
    """Serve a page and an HTTP API for a trained model.

    Args:
        run: A run folder or an exported model.
        port: The port to listen on; 0 takes any free one.
        host: The address to listen on. The server has no login, so anyone who reaches it can use the model.
        checkpoint: last, best or a step. By default the final model, or else the newest checkpoint.
    """
    require("nicegui", "serve", "trainer serve")
    from trainer.predict.serve.server import serve_model

    serve_model(run, checkpoint, host, port)


def inspect(runs: Positional[list[Path]], as_json: Json = False) -> None:
    """Show the state of runs, side by side, and verify their checkpoints and models.

    Args:
        runs: Run folders, or their URLs.
        as_json: Print JSON.
    """
    from trainer.cli.inspection import inspect_run, print_runs
    from trainer.cli.output import print_json

    if not runs:
        raise InputError("give one or more run folders")
    reports = [inspect_run(path) for path in runs]
    print_json(reports) if as_json else print_runs(reports)


def new(folder: Positional[Path]) -> None:
    """Start a project of your own: a model, its data, the loop, launch configs and a test.

    Args:
        folder: Where to write it.
    """
    from trainer.cli.new import write_project

    write_project(folder)


_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train_recipe,
    **{command.__name__: command for command in (evaluate, predict, export, serve, inspect, new)},
}


def _chosen(words: list[str], choices: dict[str, str | None], program: str, role: str) -> str | None:
    """The first word, which must be among the choices; None after --help."""
    lines = (f"  {name:10}{(doc or '').splitlines()[0]}" for name, doc in choices.items())
    usage = (
        f"usage: {program} {role} [flags]\n\n" + "\n".join(lines) + f"\n\n`{program} {role} --help` lists the flags."
    )
    if words[:1] in (["-h"], ["--help"]):
        say(usage)
        return None
    if not words or words[0] not in choices:
        problem = f"{words[0]} is no {role.lower()}.{suggestion(words[0], choices)}" if words else f"give a {role}"
        launcher = " A launcher's flags go before the script's name." if words and "_" in words[0] else ""
        raise InputError(f"{problem}{launcher}\n{usage}")
    return words[0]


def _dispatch(words: list[str]) -> None:
    if words[:1] == ["--version"]:
        say(f"accelerate-trainer {__version__}")
    elif name := _chosen(words, {name: command.__doc__ for name, command in _COMMANDS.items()}, "trainer", "COMMAND"):
        if name == "train":
            train_recipe(words[1:])
        else:
            options = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
            tyro.cli(_COMMANDS[name], args=words[1:], prog=f"trainer {name}", config=options)


def command_line() -> NoReturn:
    exit_after(lambda: _dispatch(without_local_rank(sys.argv[1:])))
