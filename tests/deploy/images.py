"""The Containerfile's image, built by buildah over a Debian that debootstrap makes. Nothing is pulled."""

import json
import os
import resource
import shutil
import ssl
import subprocess
from pathlib import Path

from harness import ROOT

DEPLOY = ROOT / "examples/deploy"
SITE_PACKAGES = "opt/troupe/lib/python3.11/site-packages"


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout.strip()


class Store:
    """buildah's storage, with the image localhost/base. The folder `debian` has the same files."""

    def __init__(self, folder):
        self.folder, self.debian = folder, folder / "debian"
        (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        self.policy = f"--signature-policy={folder}/policy.json"
        self.command = ["buildah", "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]

        packages = "--include=python3-venv,ca-certificates,systemd"
        output_of("unshare", "--mount", "debootstrap", "--variant=minbase", packages, "bookworm", self.debian)
        shutil.rmtree(self.debian / "var/cache/apt")
        if certificates := ssl.get_default_verify_paths().cafile:  # so pip trusts what this machine does
            shutil.copy(certificates, self.debian / "etc/ssl/certs/ca-certificates.crt")

        base = self.buildah("from", self.policy, "scratch")
        self.buildah("add", base, self.debian, "/")
        env = {
            name: os.environ[name] for name in ("PIP_INDEX_URL", "PIP_DEFAULT_TIMEOUT") if name in os.environ
        }
        env["PATH"] = "/usr/local/bin:/usr/sbin:/usr/bin"
        self.buildah("config", *(f"--env={name}={value}" for name, value in env.items()), base)
        self.buildah("commit", self.policy, "--rm", base, "localhost/base")

    def buildah(self, *arguments):
        return output_of("unshare", "--mount", *self.command, *arguments)

    def build(self, *flags, file=DEPLOY / "Containerfile"):
        local = ["--isolation=chroot", "--pull=never", "--build-arg=BASE=localhost/base"]
        for name, limit in {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}.items():
            soft, hard = resource.getrlimit(limit)  # its defaults may be more than we are allowed
            local.append(f"--ulimit={name}={soft}:{hard}")
        self.buildah("build", self.policy, *local, *flags, "--file", file, ROOT / "build/dist")


class Image:
    """`root` has its files, and `config` its user and environment.

    vfs copies an image several times. So PyTorch's libraries for GPUs, which are two thirds of this one, are
    installed into volumes. `mounts` puts them back."""

    def __init__(self, store):
        self.mounts = {f"/{SITE_PACKAGES}/{name}": store.folder / name for name in ("nvidia", "triton")}
        for folder in self.mounts.values():
            folder.mkdir()
        store.build(*(f"--volume={path}:{at}" for at, path in self.mounts.items()), "--tag=localhost/troupe")

        self.config = json.loads(store.buildah("inspect", "--type=image", "localhost/troupe"))["OCIv1"][
            "config"
        ]
        container = store.buildah("from", store.policy, "--pull=never", "localhost/troupe")
        self.root = Path(store.buildah("mount", container))
        self.command = self.root / SITE_PACKAGES / "troupe/_native/bin/troupe"
