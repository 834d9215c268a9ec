"""The rules of docs/architecture.md."""

import ast
import graphlib
import re
from functools import cache

import pytest
from harness import ROOT, cli

import trainer
from trainer import catalog

PACKAGE = ROOT / "trainer"
LAYERS = [  # from the bottom up
    *("first_use", "scoped", "credentials", "errors", "messages", "rules", "config", "task", "seeding", "catalog"),
    *("private", "process"),
    *("storage", "devices", "tree", "lazy", "parallel", "speed", "data", "sources", "formats", "checkpoint", "report"),
    *("training", "run", "own_loop", "loop", "causal", "predict", "recipes", "cli", "__main__"),
]
# Documented names of the standard library, and keys of other libraries' files.
NOT_PRIVATE = {"_exit", "_current_frames", "_asdict", "_fields", "_replace", "_extra_state", "_type", "_data_files"}


@cache
def modules():
    paths = (path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "cli" / "template")
    named = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    return {name: ast.parse(path.read_text()) for name, path in named.items()}


def imports_of(module):
    """Also those inside functions, as (module, name). A name of `trainer` or of the kit counts as its home's."""
    for node in ast.walk(modules()[module]):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "trainer":
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield (inner if inner in modules() else node.module), alias.name
        elif isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name.partition(".")[0] == "trainer")


def homes_of(module):
    public = {name: home for home, name in imports_of("trainer")}
    return {public.get(name) if home == "trainer" else home for home, name in imports_of(module)} - {None}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_no_import_points_upward():
    upward = [(a, b) for a in modules().keys() - {"trainer"} for b in homes_of(a) if layer(b) > layer(a)]
    assert not upward


def test_no_imports_form_a_circle():
    graph = {module: homes_of(module) for module in modules().keys() - {"trainer"}}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_the_loop_imports_public_names_only():
    assert {home for home, _ in imports_of("trainer.loop")} == {"trainer"}


def test_a_recipe_imports_itself_the_public_names_and_the_kit_which_has_nothing_unused():
    from_the_kit = set()
    for module in modules():
        if own := re.match(r"trainer\.recipes\.(?!kit$)\w+", module):
            for home, name in imports_of(module):
                assert home in ("trainer", "trainer.recipes.kit") or f"{home}.".startswith(f"{own[0]}."), (module, home)
                from_the_kit |= {name} if home == "trainer.recipes.kit" else set()
    assert from_the_kit == {name for _, name in imports_of("trainer.recipes.kit")} - {"import_on_first_use"}


def test_nothing_outside_the_recipes_names_one_or_tests_for_one():
    for module, tree in modules().items():
        if not module.startswith(("trainer.recipes", "trainer.catalog", "trainer.formats", "trainer.task")):
            nodes = list(ast.walk(tree))
            assert "RecipeTask" not in {node.id for node in nodes if isinstance(node, ast.Name)}, module
            compared = (part for node in nodes if isinstance(node, ast.Compare) for part in ast.walk(node))
            names = {part.value for part in compared if isinstance(part, ast.Constant)}
            # Files have a format called image.
            assert not names & (set(catalog.RECIPES) - {"image"} if "sources" in module else set(catalog.RECIPES)), (
                module
            )


def test_only_formats_knows_of_older_releases():
    for path in PACKAGE.rglob("*.py"):
        assert path.parent.name == "formats" or not re.search(r"(?i)(release|format)[ _]?[12]\b", path.read_text()), (
            path
        )


def names_in(node):
    match node:
        case ast.Attribute(attr=name):
            return [name]
        case ast.ImportFrom(module=module, names=aliases):
            return [*module.split("."), *(alias.name for alias in aliases)]
        case ast.Import(names=aliases):
            return [part for alias in aliases for part in alias.name.split(".")]
        case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr" | "replaced" | "setting"), args=[_, key, *_]):
            return [key.value] if isinstance(key, ast.Constant) else []
    return []


def defined_in(node):
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            return name


def test_other_libraries_private_names_stand_in_one_folder():
    nodes = [
        (m, node) for m, tree in modules().items() if not m.startswith("trainer.private") for node in ast.walk(tree)
    ]
    ours = {defined_in(node) for _, node in nodes} | NOT_PRIVATE
    assert not [
        (m, name) for m, node in nodes for name in names_in(node) if re.match("_[^_]", name) and name not in ours
    ]


def test_each_private_call_has_its_reason_and_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests" / "private").glob("*.py"))
    for module, tree in modules().items():
        for node in tree.body if module.startswith("trainer.private.") else ():
            is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
            names = [node.name] if is_definition else [defined_in(part) for part in ast.walk(node)]
            for name in (name for name in names if name and not name.startswith("_")):
                assert re.search(rf"\b{name}\b", tests), f"{module}.{name} has no test"
                assert not is_definition or ast.get_docstring(node), f"{module}.{name} gives no reason"


FIFTH = {
    "config": """
from dataclasses import dataclass
from trainer.recipes.kit import DataConfig

@dataclass(kw_only=True)
class CONFIG(DataConfig):
    "Learn y from x."
    _recipe = "line"
""",
    "predictor": """
import torch
from trainer.recipes.kit import OnePass, Value, write_recipe

class Line(OnePass):
    value = Value("y", 0.0, 1.0)
    def __init__(self, config):
        self.config, self.model = config, torch.nn.Linear(1, 1)
        self.module = self.model
    def encode(self, inputs, config):
        yield list(inputs), (torch.tensor([[float(x)] for x in inputs]),)
    def decode(self, output):
        return [{"value": value} for value in output[:, 0].tolist()]
    def arguments(self, batch):
        return (batch["x"].float()[:, None],)
    def from_a_request(self, given):
        return float(given)
    def save(self, folder):
        write_recipe(folder, self.config)

def load(config, assets):
    return Line(config)
""",
    "task": """
import trainer
from trainer.recipes.kit import RecipeTask
from trainer.recipes.line.predictor import Line

def build(config, earlier):
    return task_for(Line(config), config)

def task_for(predictor, config):
    def loss(model, batch):
        return {"loss": (model(*predictor.arguments(batch))[:, 0] - batch["y"]).square().sum()}
    rows = list(trainer.source(config.data or config.val_data))
    return RecipeTask(
        config=config, model=predictor.model, train_data=rows, val_data=rows, loss=loss, assets=predictor.save
    )
""",
    "export": """
from trainer.recipes.kit import Exporter

class exporter(Exporter):
    def __init__(self, config):
        pass
    def trial_inputs(self, predictor):
        return [0, 1, 2]
""",
}


def test_a_fifth_recipe_is_one_package_and_one_line(tmp_path, monkeypatch):
    (tmp_path / "line").mkdir()
    for part, source in FIFTH.items():
        (tmp_path / "line" / f"{part}.py").write_text(source)
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"x": {x / 10}, "y": {x / 5}}}\n' for x in range(10)))
    monkeypatch.setattr("trainer.recipes.__path__", [str(PACKAGE / "recipes"), str(tmp_path)])
    monkeypatch.setattr(catalog, "RECIPES", (*catalog.RECIPES, "line"))
    monkeypatch.chdir(tmp_path)
    cli("train", "line", "--data", "rows.jsonl", "--steps", 200, "--lr", 0.1, "--out", "run")
    cli("export", "run", "exported")
    exported = trainer.load("exported")
    assert exported.predict(0.5)[0]["value"] == pytest.approx(1, abs=0.05)
    assert exported.evaluate("rows.jsonl")["loss"] < 0.01
