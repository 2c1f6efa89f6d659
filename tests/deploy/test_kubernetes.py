"""The manifests, given to a real API server and its controllers. With no kubelet, their pods never start."""

import json
import subprocess

import pytest
from harness import Project, wait_until
from images import DEPLOY, output_of

MANIFESTS = (DEPLOY / "kubernetes.yaml").read_text()
KUBECONFIG = """
apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: certificate.pem}}]
users: [{name: test, user: {token: test}}]
contexts: [{name: test, context: {cluster: test, user: test, namespace: troupe}}]
current-context: test
"""
SERVERS = [
    "etcd --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379",
    """kube-apiserver --etcd-servers=http://127.0.0.1:2379 --token-auth-file=tokens.csv
    --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
    --tls-cert-file=certificate.pem --tls-private-key-file=key.pem --service-cluster-ip-range=10.96.0.0/24
    --service-account-key-file=key.pem --service-account-signing-key-file=key.pem
    --service-account-issuer=test""",
]
CONTROLLERS = """kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0
    --controllers=deployment,replicaset,statefulset,serviceaccount"""
CERTIFICATE = """openssl req -x509 -newkey rsa:2048 -noenc -keyout key.pem -out certificate.pem
    -subj /CN=test -addext subjectAltName=IP:127.0.0.1"""


class Kubernetes:
    """Its network namespace has only loopback. Its namespace `troupe` admits only restricted pods."""

    def __init__(self, folder):
        self.project = Project(folder)
        (folder / "kubeconfig").write_text(KUBECONFIG)
        (folder / "tokens.csv").write_text("test,test,test,system:masters\n")
        output_of(*CERTIFICATE.split(), cwd=folder)

    def start(self):
        script = "ip link set lo up && echo ready && exec sleep infinity"
        holder = self.project.command("--net", "sh", "-c", script, program=["unshare"])
        wait_until(lambda: "ready" in holder.stdout, "there is a network namespace")
        self.prefix = ["nsenter", "--net", f"--target={holder.process.pid}"]
        for server in SERVERS:
            self.project.command(*server.split(), program=self.prefix)
        self.until(lambda: self.kubectl("get", "--raw=/readyz").returncode == 0, "the API server is ready")

        self.project.command(*CONTROLLERS.split(), program=self.prefix)
        self.kubectl("create", "namespace", "troupe", check=True)
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        self.kubectl("label", "namespace", "troupe", *labels, check=True)

    def until(self, condition, what):
        def holds():
            for run in self.project.runs:
                assert run.process.poll() is None, run.stderr[-4000:]
            return condition()

        return wait_until(holds, what)

    def kubectl(self, *arguments, **options):
        command = [*self.prefix, "kubectl", "--kubeconfig=kubeconfig", "--cache-dir=cache", *arguments]
        return subprocess.run(command, cwd=self.project.folder, capture_output=True, text=True, **options)

    def apply(self, text, *flags):
        return self.kubectl("apply", "--validate=strict", "--warnings-as-errors", *flags, "-f-", input=text)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments, check=True).stdout)


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    kubernetes = Kubernetes(tmp_path_factory.mktemp("kubernetes"))
    try:
        kubernetes.start()
        yield kubernetes
    finally:
        for run in kubernetes.project.runs:
            run.kill_all()


@pytest.mark.parametrize(
    ("right", "wrong", "objection"),
    [
        ("terminationGracePeriodSeconds", "terminationGracePeriod", "unknown field"),
        ("{name: shm, mountPath", "{name: memory, mountPath", "Not found"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    ],
)
def test_the_api_server_objects_to_broken_manifests(kubernetes, right, wrong, objection):
    done = kubernetes.apply(MANIFESTS.replace(right, wrong), "--dry-run=server")
    assert done.returncode != 0 and objection in done.stderr


def test_the_manifests_are_accepted_and_their_pods_are_admitted(kubernetes):
    done = kubernetes.apply(MANIFESTS)
    assert (done.returncode, done.stderr) == (0, "")
    kubernetes.until(lambda: len(kubernetes.get("pods")["items"]) == 3, "there are three pods")

    service = kubernetes.get("service", "troupe-scheduler")["spec"]
    assert service["clusterIP"].startswith("10.96."), "it has an address before any pod is ready"
    selector = ",".join(f"{key}={value}" for key, value in service["selector"].items())
    (scheduler,) = kubernetes.get("pods", f"--selector={selector}")["items"]
    assert scheduler["metadata"]["name"] == "troupe-scheduler-0"
    assert kubernetes.get("persistentvolumeclaim", "state-troupe-scheduler-0")
