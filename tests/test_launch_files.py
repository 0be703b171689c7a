"""cluster/ and jobs/, checked offline."""

import importlib.metadata
import os
import re
import shlex
import subprocess

import pytest

pytest.importorskip("ray")

import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from dist_rec.cli.command import model_command_config
from dist_rec.config import DeviceOptions, TuneConfig
from dist_rec.distributed.cluster import Nodes, declared_nodes, launcher_nodes, place
from dist_rec.errors import DistRecError
from tests.helpers import ROOT

PINS = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines())


def launcher(name, spot=False):
    text = (ROOT / "cluster" / f"{name}.yaml").read_text()
    if spot:
        text = re.sub(r"uncomment:\n( *)# ", r"\n\1", text)
    config = prepare_config(yaml.safe_load(text))
    validate_config(config)
    return config


@pytest.mark.parametrize(("name", "root"), [("aws", "s3://"), ("gcp", "gs://"), ("on_premises", "/shared/")])
def test_a_launcher_sets_the_storage_keeps_the_token_and_hides_the_dashboard(name, root):
    config = launcher(name)
    assert f"--env DIST_REC_STORAGE={root}" in " ".join(config["docker"]["run_options"])
    assert config["auth_mode"] == "token"
    assert re.findall(r"--dashboard-host=(\S+)", " ".join(config["head_start_ray_commands"])) == ["127.0.0.1"]
    assert not config["head_setup_commands"] and not config["worker_setup_commands"]


@pytest.mark.parametrize(("name", "spot"), [("aws", "'MarketType': 'spot'"), ("gcp", "'preemptible': True")])
def test_a_cloud_with_no_worker_yet_gives_a_plain_job_gpus(name, spot):
    config = launcher(name)
    assert config["available_node_types"]["gpu"]["min_workers"] == 0
    placement = place(DeviceOptions(), 1, launcher_nodes(config))
    assert (placement.device, placement.slots, placement.replaced) == ("cuda", 32, True)
    kinds = launcher(name, spot=True)["available_node_types"]
    assert spot in str(kinds["gpu"]) and spot not in str(kinds["head"]) + str(config)


@pytest.mark.parametrize("name", ["raycluster", "rayjob"])
def test_kuberay_declares_the_nodes_that_it_can_start(name):
    spec = yaml.safe_load((ROOT / "cluster" / "kuberay" / f"{name}.yaml").read_text())["spec"]
    if name == "rayjob":
        _, _, verb, *words = shlex.split(spec["entrypoint"])
        assert verb == "dist_rec.tune" and model_command_config(TuneConfig, words).name == "tafa"
        spec = spec["rayClusterSpec"]
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    containers = [group["template"]["spec"]["containers"][0] for group in groups]
    settings = [{entry["name"]: entry["value"] for entry in container["env"]} for container in containers]
    limits = [container["resources"]["limits"] for container in containers]
    assert declared_nodes(settings[0]["DIST_REC_NODES"]) == [
        Nodes(float(limit["cpu"]), float(limit.get("nvidia.com/gpu", 0)), group.get("maxReplicas", 1), True)
        for limit, group in zip(limits, groups, strict=True)
    ]
    assert len({env["DIST_REC_STORAGE"] for env in settings}) == len({c["image"] for c in containers}) == 1
    assert (spec["authOptions"]["mode"], groups[0]["serviceType"]) == ("token", "ClusterIP")
    assert spec["rayVersion"] == PINS["ray"] and spec["enableInTreeAutoscaling"]


@pytest.mark.parametrize("text", ["8", "[]", '[{"GPU": 1}]', "eight"])
def test_badly_declared_nodes_are_refused(text):
    with pytest.raises(DistRecError, match="write it as"):
        declared_nodes(text)


def test_the_images_versions_agree():
    text = (ROOT / "cluster" / "Dockerfile").read_text()
    [(version, cuda)] = re.findall(r"FROM rayproject/ray:([\d.]+)-py311-(cu12\d)", text)
    assert version == PINS["ray"] == importlib.metadata.version("ray")
    assert re.findall(r"torch==(\S+) --index-url \S+/(\w+)", text) == [(PINS["torch"], cuda)]
    copied = re.findall(r"^COPY --chown=ray (.+) \S+$", text, re.MULTILINE)
    assert copied and all((ROOT / name).exists() for line in copied for name in line.split())


@pytest.mark.parametrize("verb", ["prepare", "train", "tune", "compare", "export"])
def test_a_job_passes_its_words_on_whole(verb, tmp_path):
    (tmp_path / "ray").write_text('#!/bin/sh\nprintf "%s|" "$@"\n')
    (tmp_path / "ray").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    submitted = subprocess.check_output([ROOT / "jobs" / f"{verb}.sh", "data=a b"], env=env, text=True)
    assert submitted == f"job|submit|--|python|-m|dist_rec.{verb}|data=a b|"
