"""The examples for schedulers, on made-up hosts. This file does what each scheduler would."""

import json
import re
import secrets
import sys
from pathlib import Path

import pytest
import yaml
from cluster.spread import as_srun
from harness.namespaces import Network, need_namespaces
from harness.toolchains import ROOT

pytestmark = pytest.mark.slow

# No home is shared, so only the example's own secret can admit the ranks.
ENV = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": "/dev/shm"}


def train(jobs, ranks):
    """`ranks` has the host, the command and the variables of each."""
    (jobs.folder / "examples").symlink_to(ROOT / "examples")
    started = [
        jobs.popen([*host.enter, *command], ENV | env, text=True) for host, command, env in ranks
    ]
    results = [jobs.finish(process, timeout=60) for process in started]
    assert [result.returncode for result in results] == [0] * len(ranks), results
    assert f"identical on {len(ranks)} of {len(ranks)} ranks" in results[0].stdout


def test_kubernetes(jobs):
    need_namespaces()
    text = (ROOT / "examples/kubernetes.yaml").read_text()
    service, job = yaml.safe_load_all(text)
    name, spec, pod = job["metadata"]["name"], job["spec"], job["spec"]["template"]["spec"]
    # What it takes for pods to have names, and to run all at once.
    assert service["spec"]["clusterIP"] == "None" and spec["completionMode"] == "Indexed"
    assert service["spec"]["selector"] == {"job-name": name}
    assert pod["subdomain"] == service["metadata"]["name"]
    assert spec["parallelism"] == spec["completions"]
    [container] = pod["containers"]
    created = re.search(r"create secret generic (\S+) --from-file=(\w+)=", text).groups()
    secret = {created: secrets.token_hex(32) + "\n"}

    def value(variable, index):
        match variable:
            case {"value": str(text)}:
                return text
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return secret[name, key]
        path = variable["valueFrom"]["fieldRef"]["fieldPath"]
        assert path == "metadata.annotations['batch.kubernetes.io/job-completion-index']"
        return str(index)

    with Network(spec["completions"]) as network:
        ranks = []
        for index, host in enumerate(network.hosts):
            host.resolve(f"{name}-0.{pod['subdomain']}", network.hosts[0].address)
            env = {variable["name"]: value(variable, index) for variable in container["env"]}
            ranks.append((host, container["command"], env))
        train(jobs, ranks)


def test_slurm(jobs):
    need_namespaces()
    script = ROOT / "examples/slurm.sh"
    options = dict(re.findall(r"^#SBATCH --(\S+)=(\S+)$", script.read_text(), re.MULTILINE))
    nodes = int(options["nodes"])
    layout = "".join(str(node) * int(options["ntasks-per-node"]) for node in range(nodes))
    srun = jobs.folder / "srun"
    record = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    srun.write_text(f"#!{sys.executable}\n{record}")
    srun.chmod(0o755)
    batch = jobs.finish(jobs.popen(["bash", script], {"PATH": f"{jobs.folder}:{ENV['PATH']}"}))
    words, exported = json.loads(batch.stdout)
    assert "--mpi=none" in words
    command = [word for word in words if not word.startswith("--")]

    with Network(nodes) as network:
        ranks = []
        for rank, node in enumerate(layout):
            step = {k: v for k, v in as_srun(layout, rank).items() if k.startswith("SLURM_")}
            ranks.append((network.hosts[int(node)], command, exported | step))
        train(jobs, ranks)
