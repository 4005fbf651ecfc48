"""What is in deploy/, before the tools that will read it."""

import json
import re
import shutil
import ssl
import subprocess
from contextlib import ExitStack

import httpx
import pytest
import yaml

from tests.support.processes import REPOSITORY, free_port, need, serving, wait_for

CHART = REPOSITORY / "deploy/chart"
EVERY_VALUE = {
    "imagePullSecrets": [{"name": "registry"}],
    "serviceAccountName": "trainer",
    "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "api": {"allowUrls": ["s3://shop/a b"], "env": [{"name": "A", "value": "1"}]},
    "ray": {
        "workers": {
            "image": "shardrec:cuda",
            "resources": {"limits": {"nvidia.com/gpu": 1}},
            "nodeSelector": {"pool": "gpu"},
            "tolerations": [{"key": "gpu", "operator": "Exists"}],
        }
    },
}
# KubeRay's own definition is not at hand, so the pods of a RayCluster are checked as pods.
RAY_CLUSTERS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rayclusters.ray.io}
spec:
  group: ray.io
  scope: Namespaced
  names: {plural: rayclusters, kind: RayCluster}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def test_the_compose_files_are_valid_and_publish_only_our_ports_on_loopback():
    plugin = (
        shutil.which("docker")
        and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    program = ["docker", "compose"] if plugin else [need("docker-compose")]
    files = ["-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml", "--profile", "monitoring"]
    done = subprocess.run(
        [*program, *files, "config", "--format=json"],
        cwd=REPOSITORY,
        capture_output=True,
        check=True,
    )
    services = json.loads(done.stdout)["services"]
    ports = {
        (name, port["host_ip"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    assert ports == {(name, "127.0.0.1") for name in ("api", "inference", "prometheus")}
    assert services["ray-worker"]["build"]["args"] == {"VARIANT": "cuda"}
    built = [service["image"] for service in services.values() if "build" in service]
    assert sorted(built) == ["shardrec:cpu", "shardrec:cuda"]  # each by one service alone
    ours = [service for service in services.values() if service["image"] in built]
    assert {service["pull_policy"] for service in ours} == {"never"}


def helm(*arguments):
    done = subprocess.run([need("helm"), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def documents(text):
    return list(filter(None, yaml.safe_load_all(text)))


def pods(manifest):
    """By name."""
    templates = {}
    for each in documents(manifest):
        if each["kind"] == "Deployment":
            templates[each["metadata"]["name"]] = each["spec"]["template"]
        elif each["kind"] == "RayCluster":
            templates["head"] = each["spec"]["headGroupSpec"]["template"]
            templates["worker"] = each["spec"]["workerGroupSpecs"][0]["template"]
    return {name: template["spec"] for name, template in templates.items()}


def test_the_manifest_is_the_chart_with_no_shared_volume_and_few_secrets_for_each_pod():
    helm("lint", "--strict", CHART)
    manifest = (REPOSITORY / "deploy/kuberay.yaml").read_text()
    assert documents(manifest) == documents(helm("template", "shardrec", CHART))
    (version,) = re.findall('rayVersion: "(.*)"', manifest)
    assert f"ray=={version}" in (REPOSITORY / "requirements/cpu.txt").read_text().split()
    assert "persistentVolumeClaim" not in manifest

    def pods_with(variable):
        return [name for name, pod in pods(manifest).items() if variable in json.dumps(pod)]

    assert pods_with("SHARDREC_ADMIN_KEY") == ["shardrec-api"]
    assert "worker" not in pods_with("SHARDREC_DATABASE_URL")
    assert len(pods_with("SHARDREC_STORAGE_URL")) == 4


@pytest.fixture
def kubernetes(tmp_path):
    """A client of a real API server, and the kubeconfig file that leads to it."""
    store, peer, address = (f"127.0.0.1:{free_port()}" for _ in range(3))
    (tmp_path / "tokens").write_text("secret,admin,1,system:masters")
    subprocess.run([need("openssl"), "genrsa", "-out", tmp_path / "key"], check=True)
    etcd = [need("etcd"), "--data-dir=etcd", f"--listen-peer-urls=http://{peer}"]
    etcd += [f"--{kind}-client-urls=http://{store}" for kind in ("listen", "advertise")]
    server = [need("kube-apiserver"), f"--etcd-servers=http://{store}", "--cert-dir=."]
    server += ["--bind-address=127.0.0.1", f"--secure-port={address.partition(':')[2]}"]
    server += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--token-auth-file=tokens", "--service-cluster-ip-range=10.0.0.0/24"]
    server += ["--service-account-key-file=key", "--service-account-signing-key-file=key"]
    server += ["--service-account-issuer=test", "--disable-admission-plugins=ServiceAccount"]
    with ExitStack() as stack, (tmp_path / "log").open("w") as log:
        for command in (etcd, server):
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=log))
            stack.callback(process.kill)
        certificate = tmp_path / "apiserver.crt"
        wait_for((tmp_path / "apiserver.key").exists)
        http = httpx.Client(
            base_url=f"https://{address}",
            headers={"Authorization": "Bearer secret"},
            verify=ssl.create_default_context(cafile=certificate),
            trust_env=False,
        )
        wait_for(lambda: http.get("/readyz").is_success)
        cluster = {"server": f"https://{address}", "certificate-authority": str(certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "secret"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        yield http, tmp_path / "kubeconfig"


def test_a_real_api_server_installs_the_chart_and_admits_its_pods_as_restricted(
    kubernetes, tmp_path
):
    http, config = kubernetes

    def create(route, document):
        reply = http.post(route, json=document, params={"fieldValidation": "Strict"})
        assert reply.is_success and "warning" not in reply.headers, reply.text

    create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", yaml.safe_load(RAY_CLUSTERS))
    wait_for(lambda: http.get("/apis/ray.io/v1/rayclusters").is_success)
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    create("/api/v1/namespaces", {"metadata": {"name": "shop", "labels": labels}})
    (tmp_path / "values.json").write_text(json.dumps(EVERY_VALUE))
    flags = [f"--kubeconfig={config}", "--namespace=shop"]
    for number, values in enumerate([[], [f"--values={tmp_path}/values.json"]]):
        helm("upgrade", "--install", "shardrec", CHART, *flags, *values)
        for name, pod in pods(helm("get", "manifest", "shardrec", *flags)).items():
            named = {"metadata": {"name": f"{name}-{number}"}, "spec": pod}
            create("/api/v1/namespaces/shop/pods", named)
    api = http.get("/apis/apps/v1/namespaces/shop/deployments/shardrec-api").json()["spec"]
    assert api["replicas"] == 2
    assert "--allow-url=s3://shop/a b" in api["template"]["spec"]["containers"][0]["args"]


def test_each_alert_fires_on_its_own_fault_and_names_metrics_that_exist(copied, tmp_path):
    rules = REPOSITORY / "deploy/alerts.yml"
    healthy = dict.fromkeys(re.findall(r"shardrec_\w+", rules.read_text()), 0)
    with serving(copied) as server:
        assert set(healthy) <= set(re.findall(r"# TYPE (\w+)", server.http.get("/metrics").text))
    healthy |= {"up": 1, "shardrec_live_database_up": 1, "shardrec_job_database_up": 1}
    faults = {
        None: {},
        "ScheduledJobFailed": {"shardrec_schedule_failed": 1},
        "ScheduledJobRefused": {"shardrec_schedule_refused": 1},
        "ScheduledJobHeld": {"shardrec_schedule_held": 1},
        "LiveVersionOld": {"shardrec_model_age_seconds": 9 * 86400},
        "VersionRefused": {"shardrec_model_refused": 1},
        "ScoresDrifting": {"shardrec_score_drift": 0.3},
        "LiveDataBehind": {"shardrec_live_lag_seconds": 100},
        "DatabaseDown": {"shardrec_job_database_up": 0},
        "ServerDown": {"up": 0},
    }
    tests = []
    for alert, fault in faults.items():
        series = [
            {"series": f'{name}{{job="shardrec",model="shop"}}', "values": f"{value}+0x30"}
            for name, value in (healthy | fault).items()
        ]
        firing = [{"labels": f'{{alertname="Shardrec{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        expected = {"expr": query, "eval_time": "20m", "exp_samples": firing}
        tests.append({"interval": "1m", "input_series": series, "promql_expr_test": [expected]})
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
    subprocess.run([need("promtool"), "test", "rules", tmp_path / "tests.yml"], check=True)
