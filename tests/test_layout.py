"""Imports point down the layout of docs/code.md."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = [
    *("experiments", "lightning_modules.cli"),
    *("lightning_modules.calls", "lightning_modules.update"),
    *("lightning_modules.tuning", "lightning_modules.study", "lightning_modules.pipeline"),
    *("lightning_modules.configs", "lightning_modules.presets"),
    *("lightning_modules.baseline_search", "lightning_modules.tracking"),
    *(
        "lightning_modules.fitter",
        "lightning_modules.isolation",
        "lightning_modules.modules",
        "hgru_gym.api",
    ),
    *(f"hgru_gym.{name}" for name in ["external", "sb3", "recommender", "report", "simulation"]),
    *(f"hgru_gym.{name}" for name in ["evaluation", "agents"]),
    *(
        f"hgru_gym.{name}"
        for name in ["baselines", "envs", "signals", "sessions", "runs", "models", "data"]
    ),
    *("hgru_gym._support", "hgru_gym.errors"),
]
UPWARD = {
    ("hgru_gym.api", "lightning_modules.calls"),  # only once training is asked for
}


def layer(module):
    return next((one for one in ORDER if f"{module}.".startswith(f"{one}.")), None)


def imports():
    for package in ("hgru_gym", "lightning_modules"):
        for file in (ROOT / package).rglob("*.py"):
            module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ImportFrom):
                    assert not node.level, f"{module} has a relative import"
                    yield from ((module, f"{node.module}.{name.name}") for name in node.names)
                elif isinstance(node, ast.Import):
                    yield from ((module, name.name) for name in node.names)


def test_every_module_has_a_place_and_imports_only_from_below():
    pairs = [pair for pair in imports() if pair[0].count(".") > 1 or "__init__" not in pair[0]]
    assert len(pairs) > 500
    assert [module for module, _ in pairs if not layer(module)] == []
    layers = {(layer(module), layer(name)) for module, name in pairs if layer(name)}
    assert {pair for pair in layers if ORDER.index(pair[0]) > ORDER.index(pair[1])} == UPWARD


def test_the_library_imports_neither_lightning_nor_wandb():
    outside = {
        name.partition(".")[0] for module, name in imports() if module.startswith("hgru_gym")
    }
    assert "torch" in outside
    assert not outside & {"lightning", "pytorch_lightning", "wandb"}


def test_no_modules_import_each_other_in_a_cycle():
    """Imports for type checking and inside functions count too."""
    files = [
        file for top in ("hgru_gym", "lightning_modules") for file in (ROOT / top).rglob("*.py")
    ]
    paths = {".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files}
    modules = {path.removesuffix(".__init__") for path in paths}
    graph = defaultdict(set)
    for module, name in imports():
        imported = name if name in modules else name.rpartition(".")[0]
        if imported in modules:
            graph[module.removesuffix(".__init__")].add(imported)
    assert sum(map(len, graph.values())) > 500
    TopologicalSorter(graph).prepare()  # raises a CycleError that names the modules
