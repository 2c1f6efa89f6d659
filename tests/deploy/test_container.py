"""The Containerfile's image, and the manifests' commands in it. No container runtime takes part."""

import os
import signal

import pytest
import yaml
from hosts import ENDLESS, Client, Host
from images import DEPLOY, output_of

SERVICE, SCHEDULER, NODE = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())


class Pods:
    """Each has a network namespace, the image's user and environment, no capabilities, and its volumes."""

    def __init__(self, project, network, image):
        self.project, self.network, self.image = project, network, image
        self.folder, self.started = project.folder / "pods", []

    def volume(self, name, volume, group=None):
        """With the owner and the mode that a kubelet would give a new one."""
        path = self.folder / name / "volumes" / volume
        if not path.exists():
            path.mkdir(parents=True)
            os.chown(path, 0, group or 0)
            path.chmod(0o2775 if group else 0o755)
        return path

    def start(self, name, workload, secret=None):
        pod = workload["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        group = pod["securityContext"].get("fsGroup")
        kinds = {volume["name"]: volume for volume in pod.get("volumes", [])}
        mounts = dict(self.image.mounts)
        for mount in container["volumeMounts"]:
            path = mounts[mount["mountPath"]] = self.volume(name, mount["name"], group)
            if "emptyDir" in kinds.get(mount["name"], {}):
                path.chmod(0o777)
            elif "secret" in kinds.get(mount["name"], {}):
                (path / "cluster.yaml").write_text(secret)

        prefix = self.network.prefix(name) if name in self.network.names else self.network.add_host(name)
        service = f"echo {self.network.address('scheduler')} {SERVICE['metadata']['name']} >>etc/hosts"
        config = self.image.config
        user, own_group = config["User"].split(":")
        command = ["setpriv", f"--reuid={user}", f"--regid={own_group}", f"--groups={group or own_group}"]
        command += ["--no-new-privs", "--bounding-set=-all"]
        command += ["env", "-i", f"--chdir={config['WorkingDir']}", *config["Env"], *container["command"]]
        root, folder = self.image.root, self.folder / name / str(len(self.started))
        self.started.append(Host(self.project, folder, name, prefix, root, mounts, command, service))
        return self.started[-1]


def terminate(pod):
    os.kill(pod.first_process(), signal.SIGTERM)
    pod.run.finish()


@pytest.fixture
def pods(project, network, image):
    pods = Pods(project, network, image)
    yield pods
    for pod in pods.started:
        pod.kill()


@pytest.fixture
def client(project, network, image, pods):
    """It dials the scheduler's loopback, as `kubectl port-forward` does."""
    pods.start("scheduler", SCHEDULER).await_line("listens")
    state = pods.volume("scheduler", "state") / "troupe"
    secret = (state / "cluster.yaml").read_text()
    for name in "ab":
        pods.start(name, NODE, secret).await_line("has joined")

    forwarded = project.folder / "forwarded.yaml"
    forwarded.write_text(secret.replace("address: troupe-scheduler:", "address: 127.0.0.1:"))
    return Client(project, image, network.prefix("scheduler"), state, forwarded)


def test_the_image_runs_troupe_as_a_user_and_keeps_no_wheel(image):
    assert image.config["Entrypoint"] == ["troupe"] and image.config["User"] == "10001:10001"
    assert not list(image.root.glob("dist/*")) and not (image.root / "root/.cache/pip").exists()


def test_a_broken_containerfile_fails_the_build(store, tmp_path):
    file = tmp_path / "Containerfile"
    file.write_text((DEPLOY / file.name).read_text().replace("target=/dist", "target=/wheels"))
    with pytest.raises(AssertionError, match=r"troupe-\*\.whl"):
        store.build(file=file)


def test_the_pods_train_a_native_job_and_a_pytorch_one(client):
    job = client.submit(placement="strict_spread").finish()
    assert sorted(job.nodes()) == ["a", "b"] and (job.fetch() / "model.safetensors").exists()
    assert "weight 1.00, extra 7, user 10001" in client.train_with_pytorch()


def test_the_readiness_probe_connects_and_is_not_logged(client, pods):
    port = SCHEDULER["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["tcpSocket"]["port"]
    assert SERVICE["spec"]["ports"] == [{"port": port}]
    client.json("nodes")  # by now it has logged that they joined
    log = pods.started[0].run.stderr
    output_of(*client.prefix, "bash", "-c", f": <>/dev/tcp/{pods.network.address('scheduler')}/{port}")
    assert len(client.json("nodes")) == 2 and pods.started[0].run.stderr == log


def test_a_node_hands_over_at_sigterm(client, pods):
    job = client.submit(**ENDLESS).trains_on("ab")
    terminate(pods.started[2])
    job.trains_on("a").stop_with_no_step_lost()


def test_a_job_outlasts_the_schedulers_pod(client, pods):
    job = client.submit(**ENDLESS).trains_on("ab")
    terminate(pods.started[0])
    pods.start("scheduler", SCHEDULER).await_line("listens")
    job.trains_on("ab").stop_with_no_step_lost()


def test_the_scheduler_cannot_write_to_its_volume_without_fs_group(pods):
    broken = yaml.safe_load(yaml.safe_dump(SCHEDULER).replace("fsGroup: 10001", ""))
    pod = pods.start("scheduler", broken)
    assert pod.run.process.wait() != 0 and "Permission denied" in pod.run.stderr
