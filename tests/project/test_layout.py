"""The package's layers, and the boundary round each model. docs/architecture.md describes both."""

import ast
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter

from tests.helpers import ROOT

PACKAGE = ROOT / "dist_rec"
# A module may import those that stand before it. The entry points come last, and import only `commands`.
LAYERS = [
    *("core", "config", "kernels", "storage", "data", "parallel", "nn", "search", "models", "recommend"),
    *("evaluation", "training", "report", "distributed", "commands", "api", "server", "cli"),
]
ENTRY_POINTS = {
    "__main__",
    "prepare",
    "train",
    "tune",
    "evaluate",
    "export",
    "compare",
    "reproduce",
    "doctor",
    "demo",
    "update",
    "serve",
}
TREES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
MODEL_FOLDERS = {module[1] for module in TREES if module[0] == "models" and module[2:]}
# A model may import the one that it extends.
EXTENDS = {"tafa_next": "tafa", "polar_hybrid": "polar"}


def imports_of(module):
    """Each imported name as its parts, those inside functions too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, module
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def own_imports_of(module):
    return [parts[1:] for parts in imports_of(module) if parts[0] == "dist_rec" and parts[1:]]


def layer_of(module):
    """A model's task lies in its folder, and is training code all the same."""
    if module[0] == "models" and ("tasks" in module[1:2] or "task" in module[2:3]):
        return "training"
    is_command_line = tuple(module[:2]) in {
        ("commands", "main"),
        ("commands", "serve"),
        ("report", "__main__"),
    }
    return "cli" if is_command_line else module[0]


def test_every_module_has_a_layer():
    assert {module[0] for module in TREES} == {*LAYERS, *ENTRY_POINTS, "__init__"} - {"cli"}


def test_imports_follow_the_layers():
    for module in TREES.keys() - {("__init__",)}:
        layer = layer_of(module)
        allowed = ["commands", "cli"] if layer in ENTRY_POINTS else LAYERS[: LAYERS.index(layer) + 1]
        for imported in own_imports_of(module):
            assert layer_of(imported) in allowed, (module, imported)


def file_of(imported):
    """The module that defines an imported name, which may itself be a module or a package."""
    names = [*imported, "__init__"], imported, imported[:-1], [*imported[:-1], "__init__"]
    return next(name for name in map(tuple, names) if name in TREES)


def test_no_imports_run_in_a_circle_even_inside_functions():
    graph = {module: set(map(file_of, own_imports_of(module))) for module in TREES}
    TopologicalSorter(graph).prepare()  # it raises an error that names the circle


def test_only_one_package_imports_ray():
    importers = {module[0] for module in TREES for parts in imports_of(module) if parts[0] == "ray"}
    assert importers == {"distributed"}


def test_a_models_folder_is_imported_only_by_the_registries_and_by_what_extends_it():
    for module in TREES.keys() - {("models", "__init__"), ("models", "tasks")}:
        own = module[1] if module[0] == "models" else None
        for imported in own_imports_of(module):
            if imported[0] == "models" and MODEL_FOLDERS & set(imported[1:2]):
                assert imported[1] in (own, EXTENDS.get(own)), (module, imported)


def test_no_code_outside_a_models_folder_asks_for_the_type_of_a_model_or_a_task():
    classes = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    kinds = {"Model", "Task"}
    while heirs := {node.name for node in classes if kinds & set(map(ast.unparse, node.bases))} - kinds:
        kinds |= heirs
    assert {"TafaNext", "Trained", "VectorTask"} <= kinds
    for module, tree in TREES.items():
        if module[0] != "models" or module[1] not in MODEL_FOLDERS:
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
                    asked = {name.id for name in ast.walk(node.args[1]) if isinstance(name, ast.Name)}
                    assert not asked & kinds, (module, node.lineno)


def python(code, *words, **options):
    """The last line that `code` prints."""
    result = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


def test_models_the_loop_and_exact_search_need_only_a_bare_machine():
    code = """
import sys, dist_rec.models.bundle, dist_rec.commands.train.worker, dist_rec.recommend.items
print({"ray", "faiss", "duckdb", "gensim", "rich", "numba", "tensorboardX"} & set(sys.modules))
"""
    assert python(code) == "set()"


def test_serving_loads_no_training_code(ranker, trained_hybrid):
    code = """
import sys, dist_rec
items, articles = map(dist_rec.load, sys.argv[1:])
items.recommend("listener-0007"), items.recommend_new(["jazz-01"]), items.similar_items("jazz-01")
articles.related("climate-012")
ours = [name.split(".") for name in sys.modules if name.startswith(("dist_rec.", "ray."))]
print([parts for parts in ours if {"training", "task", "commands", "distributed", "ray"} & set(parts)])
"""
    assert python(code, ranker, trained_hybrid) == "[]"


TOY_MODEL = '''
"""A user is the mean of their items' vectors."""

from dataclasses import dataclass

import torch

from dist_rec.config import ModelConfig, option
from dist_rec.core.sparse import counts_matrix
from dist_rec.models.base import Trained
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.vectors import VectorLayout


@dataclass
class ToyConfig(ModelConfig):
    dim: int = option(8, "width of a vector", at_least=1)


class Toy(Trained, VectorModel):
    Config = ToyConfig

    def __init__(self, config, sizes):
        super().__init__(config, sizes)
        self.items = torch.nn.Parameter(0.1 * torch.randn(sizes.items, config.dim))

    @classmethod
    def vector_layout(cls, config, sizes):
        return VectorLayout({"taste": config.dim})

    def batch(self, users, rng):
        return torch.from_numpy(counts_matrix(users.positives, self.sizes.items).toarray()).float()

    def queries(self, batch):
        return batch @ self.items / batch.sum(1, keepdim=True).clamp(min=1)

    def item_matrix(self):
        return self.items

    def forward(self, batch):
        return -(batch * (self.queries(batch) @ self.items.T).log_softmax(1)).sum()
'''

USING_THE_TOY = """
import json, sys, dist_rec
from dist_rec.commands.main import main

for words in (
    ["train", "toy", f"data={sys.argv[1]}", "out=run", "model.dim=12", "device=cpu"],
    ["evaluate", "run=run", "out=test.json"],
    ["export", "run=run", "k=3", "out=top.jsonl"],
    ["export", "run=run", "what=embeddings", "out=vectors"],
):
    assert main(words) == 0
exported = [row for row in map(json.loads, open("top.jsonl")) if row["user_id"] == "listener-0007"]
model = dist_rec.load("run")
served = model.recommend("listener-0007", k=3).to_list()
assert [row["item_id"] for row in served] == [row["item_id"] for row in exported]
assert model.explain(["jazz-01", "jazz-02"], "jazz-03").drivers
assert model.similar_items("jazz-01", k=1).to_list()[0]["neighbour_id"].startswith("jazz")
print(json.load(open("test.json"))["test"]["ndcg"]["mean"])
"""


def test_a_new_model_is_one_folder_its_config_and_its_entry_in_the_registry(prepared, tmp_path):
    for folder in "dist_rec", "configs":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    models = tmp_path / "dist_rec/models"
    (models / "toy").mkdir()
    (models / "toy/__init__.py").touch()
    (models / "toy/model.py").write_text(TOY_MODEL)
    (tmp_path / "configs/model/toy.yaml").write_text("# @package _global_\nlr: 0.05\nepochs: 10\n")
    with open(models / "__init__.py", "a") as registry:
        registry.write('from dist_rec.models.toy.model import Toy\nMODELS["toy"] = Toy\n')
    ndcg = float(python(USING_THE_TOY, prepared, cwd=tmp_path))
    assert ndcg > 0.27  # a random order scores about 0.17
