"""A program written against a release keeps working. Each list of names is its release's own."""

import inspect
import json
from dataclasses import asdict
from functools import reduce
from importlib import import_module

import pytest

import dist_rec
from dist_rec.commands.command import model_command_config
from dist_rec.config import TrainConfig, TuneConfig, shown
from dist_rec.config.composition import compose_config, flatten
from tests.helpers import FIXTURES, run
from tests.serving import server

RELEASE = FIXTURES / "f729663"
PUBLIC = json.loads((RELEASE / "public_names.json").read_text())

NAMES = {"f729663": PUBLIC, "v2": json.loads((RELEASE.with_name("v2") / "public_names.json").read_text())}


def of_each_release(part):
    return [(release, name) for release, names in NAMES.items() for name in names[part]]


def public(path):
    return reduce(getattr, path.split("."), dist_rec)


@pytest.mark.parametrize(("release", "name"), of_each_release("calls"))
def test_each_call_takes_its_arguments_in_their_places_with_their_defaults(release, name):
    parameters, promised = inspect.signature(public(name)).parameters, NAMES[release]["calls"][name]
    for place, (argument, kind, *default) in enumerate(promised):
        parameter = parameters[argument]
        assert parameter.kind.name == kind
        assert "POSITIONAL" not in kind or list(parameters).index(argument) == place
        is_changed = (name, argument) == ("fit", "data") or argument == "seen"  # as the changelog says
        assert not default or [parameter.default] == default or is_changed
    added = parameters.keys() - {argument for argument, *_ in promised}
    assert not [argument for argument in added if parameters[argument].default is inspect.Parameter.empty]


class Program:
    """It notes which names and arguments it has used."""

    def __init__(self):
        self.used = set()

    def call(self, name, *args, **kwargs):
        given = inspect.signature(public(name)).bind(*args, **kwargs).arguments
        self.used |= {name, *(f"{name}({argument})" for argument in given)}
        result = public(name)(*args, **kwargs)
        kind = type(result).__name__
        for attribute in PUBLIC["attributes"].get(kind, ()):
            getattr(result, attribute)
            self.used |= {kind, f"{kind}.{attribute}"}
        return result

    def ids(self, name, *args, **kwargs):
        results = self.call(name, *args, **kwargs)
        rows = self.call("Results.to_list", results)
        assert self.call("Results.to_pandas", results).shape == results.table.shape and len(results) == len(
            rows
        )
        return [row[results.table.column_names[-3]] for row in rows]


def use_items(program, out):
    call, ids, data = program.call, program.ids, RELEASE / "reviews.csv"
    settings = {
        "epochs": 1,
        "vector_dim": 4,
        "model": {"dim": 8, "lstm": True, "lstm_dim": 2},
        "device": "cpu",
    }
    fitted = call("fit", "tafa_rank", data, out=out, **settings)
    assert call("load", out, device="cpu").metrics == fitted.metrics and fitted.metrics["test"]["ndcg"]["n"]
    model = call("ItemRecommender", fitted.path, device="cpu", index="torch", recall=0.9, popularity=0.5)
    assert (model.name, model.path, model.measured_recall) == ("tafa_rank", str(out / "model"), None)

    user, history = "listener-0003", [{"item_id": "jazz-01", "rating": 5, "timestamp": 1, "text": "swing"}]
    a, b, c, d = ids("ItemRecommender.recommend", model, user, 4)
    rules = {"allow": [a, b, c], "deny": [a], "exclude": {user: [b]}, "unknown": "skip"}
    assert ids("ItemRecommender.recommend", model, [user, "nobody"], k=4, **rules) == [c]
    listed = ids("ItemRecommender.recommend_new", model, history, 3)
    assert ids("ItemRecommender.recommend_new", model, history, allow=listed, deny=listed[:1]) == listed[1:]
    assert len(ids("ItemRecommender.similar_items", model, [d, "gone"], k=3, unknown="skip")) == 3
    assert len(ids("ItemRecommender.similar_users", model, user, k=3, unknown="fail")) == 3

    run("prepare", f"data={data}", f"out={out}-data", "vector_dim=4")
    why = call("ItemRecommender.explain", model, user, d, data=f"{out}-data")
    assert (why.user_id, why.item_id) == (user, d) and d in call("ItemExplanation.to_html", why)
    assert why.drivers[0]._fields[:3] == ("item_id", "liked", "effect")
    assert why.reviews[0]._fields[:4] == ("item_id", "text", "attention", "words")
    assert why.reviews[0].words[0]._fields[:3] == ("start", "end", "attention")
    assert "".join(piece for piece, _ in why.reviews[0].pieces()) == why.reviews[0].text
    with pytest.raises(dist_rec.DistRecError):
        model.recommend("nobody", unknown="fail")
    program.used.add("DistRecError")


def use_articles(program, folder):
    call, ids, query = program.call, program.ids, "climate-012"
    model = call("ArticleRecommender", folder, device="cpu", index="torch", recall=0.9, pool=20)
    a, b, c, d, liked = ids("ArticleRecommender.related", model, query, 5)
    rules = {"support": {liked: 1}, "candidates": [a, b, c], "allow": [b, c, d], "deny": [b]}
    assert ids("ArticleRecommender.related", model, [query, "gone"], k=5, unknown="skip", **rules) == [c]
    assert ids("ArticleRecommender.related_to_text", model, "glacier rain", k=5, **rules) == [c]
    assert len(ids("ArticleRecommender.similar_articles", model, query, k=3, unknown="fail")) == 3

    why = call("ArticleRecommender.explain", model, query, a, support=[liked], searched=False)
    [(article, label, effect)] = why.support
    assert (article, label) == (why.support[0].article_id, why.support[0].label) == (liked, 1)
    assert why.score == pytest.approx(why.query_score + effect, abs=1e-4) and effect == why.support[0].effect
    assert a in call("PairExplanation.to_html", why)


def test_a_program_that_uses_every_name_and_argument(trained_hybrid, tmp_path):
    program = Program()
    use_items(program, tmp_path / "run")
    use_articles(program, trained_hybrid)
    wanted = {*PUBLIC["names"], *PUBLIC["calls"]}
    wanted |= {f"{name}({argument})" for name, call in PUBLIC["calls"].items() for argument, *_ in call}
    wanted |= {f"{kind}.{name}" for kind, names in PUBLIC["attributes"].items() for name in names}
    assert wanted - program.used == set() and set(PUBLIC["names"]) <= set(dist_rec.__all__)


# The changelog has the upgrade step of each.
REMOVED_KEYS = {"path", "new_items"}
REMOVED_CHOICES = {("split_by", "latest")}


def typed_out(keys, defaults, prefix=""):
    """Sets of words that give every key, and between them every choice, with the values that they mean."""
    plain = {key: choices for key, choices in keys.items() if not isinstance(defaults[key], dict | list)}
    for turn in range(max([1, *map(len, plain.values())])):
        values = {
            prefix + key: choices[turn % len(choices)] if choices else defaults[key]
            for key, choices in plain.items()
        }
        yield [f"{key}={shown(value)}" for key, value in values.items()], values


@pytest.mark.parametrize(("release", "verb"), of_each_release("commands"))
def test_each_command_takes_its_keys_and_choices_and_keeps_its_defaults(release, verb, capsys):
    defaults = NAMES[release]["defaults"][verb]
    keys = {
        key: [choice for choice in choices if (key, choice) not in REMOVED_CHOICES]
        for key, choices in NAMES[release]["commands"][verb].items()
        if key not in REMOVED_KEYS
    }
    stub = "report.__main__" if verb == "report" else verb
    kind = import_module(f"dist_rec.{stub}").COMMAND.config
    # A null `positive_above` means the first release's 3 for ratings of one to five stars. The changelog has
    # the upgrade steps for the others.
    changed = {"positive_above", "data", "refit", "seen", *["scope"] * (verb == "evaluate")}
    assert {key for key in keys if asdict(kind())[key] != defaults[key]} <= changed
    nested = {"columns": "columns.user_id=who", "search": "search.lr=[0.1]", "models": "models=[ease]"}
    for words, values in typed_out(keys, defaults):
        words += [word for key, word in nested.items() if key in keys]
        takes_model = kind in (TrainConfig, TuneConfig)
        config = model_command_config(kind, ["tafa", *words]) if takes_model else compose_config(kind, words)
        assert asdict(config).items() >= values.items()
    run(verb, "--help-all")
    shown_keys = {line.strip().partition("=")[0] for line in capsys.readouterr().out.splitlines()}
    assert shown_keys >= keys.keys()


@pytest.mark.parametrize(("release", "name"), of_each_release("models"))
def test_each_model_takes_its_keys_and_choices(release, name):
    names = NAMES[release]
    for words, values in typed_out(names["models"][name], names["model_defaults"][name], "model."):
        assert flatten(asdict(model_command_config(TrainConfig, [name, *words]))).items() >= values.items()


def test_each_route_takes_its_fields_and_requires_no_further_one(ranker):
    promised = json.loads((RELEASE.with_name("v2") / "openapi.json").read_text())
    with server(ranker) as client:
        today = client.get("/openapi.json").json()
    assert all(today["paths"][path].keys() >= methods.keys() for path, methods in promised["paths"].items())
    for name, schema in promised["components"]["schemas"].items():
        found = today["components"]["schemas"][name]
        assert found.get("properties", {}).keys() >= schema.get("properties", {}).keys()
        assert set(found.get("required", ())) <= set(schema.get("required", ()))


@pytest.mark.parametrize("preset", PUBLIC["presets"])
def test_each_preset_changes_its_model(preset):
    name = preset.partition("_")[0]
    plain = model_command_config(TrainConfig, [name])
    assert model_command_config(TrainConfig, [name, f"preset={preset}"]) != plain
