"""The Helm chart, as helm renders it. No cluster runs it."""

import shutil
import subprocess
import tomllib

import pytest
import yaml

from stanchion.cli.serve import read_settings
from tests.support.server import ROOT

CHART = ROOT / "deploy/helm/stanchion"

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def helm(*arguments, values):
    command = ["helm", *arguments, CHART, "--values", "-"]
    return subprocess.check_output(command, input=yaml.dump(values), text=True)


def render(**values):
    helm("lint", "--strict", values=values)
    objects = yaml.safe_load_all(helm("template", "chat", values=values))
    return {item["kind"]: item["spec"] for item in objects if item}


def test_the_server_takes_the_charts_arguments_and_has_time_to_drain(server):
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    flags = ["--max-model-len", 1 << 20, "--speculative-config", drafts]
    rendered = render(model="a: b", args=flags, drain={"seconds": 300})
    pod = rendered["StatefulSet"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = read_settings(container["args"])
    assert (settings.engine.model, settings.engine.max_model_len) == ("a: b", 1 << 20)
    assert settings.engine.speculative_config == drafts
    assert settings.server.port == container["ports"][0]["containerPort"]
    delay = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > delay + settings.server.shutdown_timeout > 300
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("liveness", "readiness")]
    assert paths == ["/health", "/ready"] and set(map(server.status, paths)) == {200}
    labels = rendered["StatefulSet"]["template"]["metadata"]["labels"]
    assert rendered["Service"]["selector"].items() <= labels.items()
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert container["image"] == f"stanchion:{version}"


@pytest.mark.parametrize("tag", ["gpu", "1.10", 2, 1.5, 20270104, 202701041230])
def test_the_images_tag_is_kept_as_written(tag):
    pod = render(image={"tag": tag})["StatefulSet"]["template"]["spec"]
    assert pod["containers"][0]["image"] == f"stanchion:{tag}"


@pytest.mark.parametrize(
    "release, name",
    [("chat", "chat-stanchion"), ("qwen2.5", "qwen2-5-stanchion"), ("a" * 51 + ".b", "a" * 51)],
)
def test_a_release_gives_a_name_that_a_service_may_have(release, name):
    objects = yaml.safe_load_all(helm("template", release, values={}))
    assert {item["metadata"]["name"] for item in objects if item} == {name}


@pytest.mark.parametrize("cache", [{}, {"persistent": False}, {"existingClaim": "shared"}])
def test_each_mount_has_one_volume(cache):
    rendered = render(cache=cache, replicaCount=2, tolerations=[{"key": "gpu"}])
    pods = rendered["StatefulSet"]
    pod, claims = pods["template"]["spec"], pods.get("volumeClaimTemplates", [])
    volumes = [*pod["volumes"], *(claim["metadata"] for claim in claims)]
    mounts = pod["containers"][0]["volumeMounts"]
    assert sorted(volume["name"] for volume in volumes) == sorted(mount["name"] for mount in mounts)
    assert bool(claims) == (not cache)
    assert pod["tolerations"] == [{"key": "gpu"}] and "PodDisruptionBudget" in rendered
