"""cluster/ and jobs/, checked offline."""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import tomllib
from fnmatch import fnmatch

import pytest

pytest.importorskip("ray")

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
from ray.autoscaler._private.docker import docker_start_cmds
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.serve import Application
from ray.serve.schema import ServeDeploySchema

from dist_rec import fit, load
from dist_rec.commands.command import model_command_config
from dist_rec.config import DeviceOptions, ServeConfig, TuneConfig
from dist_rec.core.errors import DistRecError
from dist_rec.distributed.cluster import Nodes, declared_nodes, launcher_nodes, place
from dist_rec.distributed.serve import PROXY_CALLBACK_VARIABLE
from dist_rec.server.running import PROXY_CALLBACK, TOKEN, _guarded_app
from tests.helpers import ROOT, run

PINS = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines())


def launcher(name, spot=False):
    text = (ROOT / "cluster" / f"{name}.yaml").read_text()
    if spot:
        text = re.sub(r"uncomment:\n( *)# ", r"\n\1", text)
    config = prepare_config(yaml.safe_load(text))
    validate_config(config)
    return config


def aws_setup():
    resources = yaml.safe_load((ROOT / "cluster" / "aws_setup.yaml").read_text())["Resources"]
    return {name: resource["Properties"] for name, resource in resources.items()}


def programs(folder, **scripts):
    """An environment whose PATH begins with these shell scripts, which stand in for programs."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize(("name", "root"), [("aws", "s3://"), ("gcp", "gs://"), ("on_premises", "/shared/")])
def test_a_launcher_sets_the_storage_keeps_the_token_and_hides_the_dashboard(name, root):
    config = launcher(name)
    assert f"--env DIST_REC_STORAGE={root}" in " ".join(config["docker"]["run_options"])
    assert config["auth_mode"] == "token"
    assert name != "on_premises" or config["auth"]["ssh_private_key"]  # a cloud makes its own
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


@pytest.mark.parametrize("name", ["aws", "gcp", "on_premises"])
def test_the_container_can_read_the_token_and_other_users_cannot(name, tmp_path):
    config = launcher(name)
    mounts, options = {AUTH_TOKEN_REMOTE_PATH: "token"}, config["docker"]["run_options"]
    start = docker_start_cmds(
        "", "image", mounts, "name", options, config["cluster_name"], "/home/ray", "echo"
    )
    words = subprocess.check_output(["bash", "-c", start], text=True).split()
    on_host, _ = words[words.index("-v") + 1].split(":")
    token = tmp_path / on_host.removeprefix("/tmp/")
    token.parent.mkdir(parents=True)
    token.touch(0o600)

    command = config["initialization_commands"][0].replace("/tmp/", f"{tmp_path}/")
    subprocess.run(["bash", "-c", command], check=True)

    assert token.stat().st_gid == int(words[words.index("--group-add") + 1])
    assert token.stat().st_mode & 0o777 == 0o640
    assert (tmp_path / "ray_tmp_mount").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_a_cloud_node_logs_in_to_the_images_registry_and_a_worker_needs_its_gpus(name):
    config = launcher(name)
    autoscaler = AutoscalingConfig(config, skip_content_hash=True)
    registry = config["docker"]["image"].split("/")[0]
    commands = autoscaler.get_initialization_commands("gpu")
    assert commands == config["initialization_commands"]
    assert re.search(rf"docker login .*--password-stdin {re.escape(registry)}$", commands[-1])
    assert config["provider"]["region"] in registry
    for command in commands:
        subprocess.run(["bash", "-n", "-c", f"({command})"], check=True)  # Ray adds the brackets
    assert autoscaler.get_docker_config("gpu")["worker_run_options"] == ["--gpus all"]
    assert "--gpus" not in str(autoscaler.get_docker_config("head"))


def test_the_aws_head_may_make_each_call_of_rays_autoscaler(tmp_path, monkeypatch):
    moto = pytest.importorskip("moto")
    import boto3
    from botocore.client import BaseClient
    from ray.autoscaler._private.aws import node_provider

    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes an SSH key there
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)  # the S3 server of other tests
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    monkeypatch.setattr(node_provider, "TAG_BATCH_DELAY", 0)
    config = launcher("aws")
    setup = aws_setup()
    with moto.mock_aws():
        for profile in ("HeadProfile", "WorkerProfile"):
            boto3.client("iam").create_instance_profile(
                InstanceProfileName=setup[profile]["InstanceProfileName"]
            )
        kinds = node_provider.AWSNodeProvider.bootstrap_config(config)["available_node_types"]

        calls, call = set(), BaseClient._make_api_call

        def record(client, operation, arguments):
            calls.add(f"{client.meta.service_model.service_name}:{operation}")
            return call(client, operation, arguments)

        with monkeypatch.context() as patch:
            patch.setattr(BaseClient, "_make_api_call", record)
            provider = node_provider.AWSNodeProvider(config["provider"], config["cluster_name"])
            provider.create_node(kinds["gpu"]["node_config"], {"ray-node-type": "worker"}, 1)
            [worker] = provider.non_terminated_nodes({})
            provider.set_node_tags(worker, {"ray-node-status": "up-to-date"})
            tags = provider.node_tags(worker)
            provider.terminate_nodes([worker])

    statements = setup["HeadRole"]["Policies"][0]["PolicyDocument"]["Statement"]
    allowed = [action for statement in statements for action in statement["Action"]]
    assert {"ec2:RunInstances", "ec2:CreateTags", "ec2:TerminateInstances"} <= calls
    assert [name for name in calls if not any(fnmatch(name, action) for action in allowed)] == []
    passed = [statement["Resource"] for statement in statements if "iam:PassRole" in statement["Action"]]
    assert passed == [{"Fn::GetAtt": ["WorkerRole", "Arn"]}]
    [required_tag] = re.findall(r"ec2:ResourceTag/([\w-]+)", json.dumps(statements))
    assert required_tag in tags


@pytest.mark.parametrize(("kind", "name"), [("head", "Head"), ("gpu", "Worker")])
def test_each_aws_node_has_its_role_with_the_bucket_and_the_image(kind, name):
    config, setup = launcher("aws"), aws_setup()
    profile = config["available_node_types"][kind]["node_config"]["IamInstanceProfile"]["Name"]
    assert setup[f"{name}Profile"] == {"InstanceProfileName": profile, "Roles": [{"Ref": f"{name}Role"}]}
    assert setup[f"{name}Role"]["ManagedPolicyArns"] == [{"Ref": "NodePolicy"}]
    assert f".amazonaws.com/{setup['Registry']['RepositoryName']}:" in config["docker"]["image"]


def test_gcps_setup_gives_each_nodes_account_the_bucket_and_the_image(tmp_path):
    log = tmp_path / "log"
    env = programs(tmp_path, gcloud=f'echo "$*" >> "{log}"; case "$*" in *describe*) exit 1; esac')
    subprocess.run([ROOT / "cluster" / "gcp_setup.sh", "YOUR_PROJECT", "YOUR_BUCKET"], env=env, check=True)
    calls = log.read_text()
    config = launcher("gcp")
    node = config["available_node_types"]["gpu"]["node_config"]
    repository = config["docker"]["image"].split("/")[2]
    registry = f"{repository} --location={config['provider']['region']}"
    grants = re.findall(
        r"add-iam-policy-binding (.+) --member=serviceAccount:(\S+) --role=roles/(\S+)", calls
    )

    assert f"repositories create {registry} " in calls
    head = "ray-autoscaler-sa-v1@YOUR_PROJECT.iam.gserviceaccount.com"  # Ray's choice
    for account in (head, node["serviceAccounts"][0]["email"]):
        assert f"service-accounts create {account.split('@')[0]}\n" in calls
        assert {(target, role) for target, member, role in grants if member == account} == {
            ("gs://YOUR_BUCKET", "storage.objectAdmin"),
            ("gs://YOUR_BUCKET", "storage.legacyBucketReader"),
            (registry, "artifactregistry.reader"),
        }


def test_gcps_boot_disk_suits_a_g2_machine():
    config = launcher("gcp")
    disk = config["available_node_types"]["gpu"]["node_config"]["disks"][0]["initializeParams"]
    assert disk["diskType"] == f"zones/{config['provider']['availability_zone']}/diskTypes/pd-balanced"
    assert disk["sourceImage"].startswith("projects/ubuntu-os-accelerator-images/")


@pytest.mark.parametrize("name", ["raycluster", "rayjob"])
def test_kuberay_declares_the_nodes_that_it_can_start(name):
    spec = yaml.safe_load((ROOT / "cluster" / "kuberay" / f"{name}.yaml").read_text())["spec"]
    if name == "rayjob":
        _, _, verb, *words = shlex.split(spec["entrypoint"])
        assert verb == "dist_rec.tune" and model_command_config(TuneConfig, words).name == "tafa"
        submitter = spec["submitterPodTemplate"]["spec"]
        spec = spec["rayClusterSpec"]
        head = spec["headGroupSpec"]["template"]["spec"]
        assert submitter["serviceAccountName"] == head["serviceAccountName"]
        assert submitter["containers"][0]["image"] == head["containers"][0]["image"]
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
    readme = (ROOT / "README.md").read_text()
    assert re.findall(r"torch==(\S+) --index-url \S+/(\w+)", readme) == [(PINS["torch"], cuda)]


def test_the_build_is_sent_what_it_copies():
    text = (ROOT / "cluster" / "Dockerfile").read_text()
    copied = " ".join(re.findall(r"^COPY --chown=ray (.+) \S+$", text, re.MULTILINE)).split()
    assert copied and all((ROOT / name).exists() for name in copied)
    sent = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(sent) == sorted(copied)


def test_the_tested_versions_lie_within_the_declared_ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = {canonicalize_name(name): version for name, version in PINS.items()}
    extras = project["optional-dependencies"]
    for line in project["dependencies"] + extras["cpu"] + extras["baselines"] + extras["sentences"]:
        requirement = Requirement(line)
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.parametrize("verb", ["doctor", "prepare", "train", "tune", "compare", "reproduce", "export"])
def test_a_job_passes_its_words_on_whole(verb, tmp_path):
    env = programs(tmp_path, ray='printf "%s|" "$@"')
    submitted = subprocess.check_output([ROOT / "jobs" / f"{verb}.sh", "data=a b"], env=env, text=True)
    assert submitted == f"job|submit|--|python|-m|dist_rec.{verb}|data=a b|"


def test_the_ray_service_names_an_application_that_builds_and_gives_its_workers_the_token():
    spec = yaml.safe_load((ROOT / "cluster/kuberay/rayservice.yaml").read_text())["spec"]
    [app] = ServeDeploySchema(**yaml.safe_load(spec["serveConfigV2"])).applications
    module, name = app.import_path.split(":")
    assert isinstance(getattr(importlib.import_module(module), name)(app.args), Application)
    [workers] = spec["rayClusterConfig"]["workerGroupSpecs"]
    assert workers["maxReplicas"] * int(workers["rayStartParams"]["num-cpus"]) == app.args["max_replicas"]
    assert TOKEN in [entry["name"] for entry in workers["template"]["spec"]["containers"][0]["env"]]
    assert spec["rayClusterConfig"]["rayVersion"] == PINS["ray"]


def test_a_replica_of_a_declared_application_needs_the_token(monkeypatch):
    monkeypatch.delenv(TOKEN, raising=False)
    with pytest.raises(DistRecError, match="does not guard the port"):
        _guarded_app(ServeConfig(run="unread"))


def kuberay(name):
    return yaml.safe_load((ROOT / "cluster" / "kuberay" / f"{name}.yaml").read_text())


def test_the_manifests_can_be_applied_together_and_no_worker_pod_restarts():
    cluster, job, service = map(kuberay, ["raycluster", "rayjob", "rayservice"])
    assert len({one["metadata"]["name"] for one in (cluster, job, service)}) == 3
    for spec in cluster["spec"], job["spec"]["rayClusterSpec"], service["spec"]["rayClusterConfig"]:
        assert [group["template"]["spec"]["restartPolicy"] for group in spec["workerGroupSpecs"]] == ["Never"]


def test_each_proxy_of_the_ray_service_limits_its_connections():
    spec = kuberay("rayservice")["spec"]
    http = ServeDeploySchema(**yaml.safe_load(spec["serveConfigV2"])).http_options
    assert (http.host, http.keep_alive_timeout_s) == ("0.0.0.0", ServeConfig.keep_alive_seconds)
    assert http.keep_alive_timeout_s > 60  # AWS's idle timeout
    for group in spec["rayClusterConfig"]["headGroupSpec"], *spec["rayClusterConfig"]["workerGroupSpecs"]:
        settings = group["template"]["spec"]["containers"][0]["env"]
        assert {"name": PROXY_CALLBACK_VARIABLE, "value": PROXY_CALLBACK} in settings


def test_the_nightly_update_ends_before_the_next_and_makes_up_missed_nights(tmp_path):
    cron = kuberay("nightly_update")["spec"]
    job = cron["jobTemplate"]["spec"]
    assert cron["concurrencyPolicy"] == "Forbid"
    assert cron["startingDeadlineSeconds"] + job["activeDeadlineSeconds"] < 24 * 3600
    [container] = job["template"]["spec"]["containers"]
    assert container["command"] == ["python", "-m", "dist_rec.update"]
    words = [word.replace("s3://YOUR_BUCKET", str(tmp_path)) for word in container["args"]]

    def write_day(day):
        rows = [
            f"user-{user},item-{(user + step) % 30},2025-03-{day:02d}T12:00:{step:02d}"
            for user in range(20 * day, 20 * day + 20)
            for step in range(6)
        ]
        (folder := tmp_path / "events" / f"2025-03-{day:02d}").mkdir(parents=True)
        (folder / "rows.csv").write_text("\n".join(["user_id,item_id,timestamp", *rows]))

    catalogue = tmp_path / "catalogue.parquet"
    pq.write_table(pa.table({"item_id": [f"item-{n}" for n in range(30)], "price": range(30)}), catalogue)
    for day in 1, 2, 3:
        write_day(day)
    saved = fit("rp3beta", tmp_path / "events", items=catalogue, out=tmp_path / "dist_rec/runs/YOUR_RUN").path
    for days in [4], [5, 6, 7]:
        for day in days:
            write_day(day)
        run("update", *words)
        users = [f"user-{20 * day}" for day in range(1, days[-1] + 2)]
        assert load(saved).recommend(users).unknown == users[-1:]
    version = load(saved).version
    run("update", *words)
    assert load(saved).version == version
