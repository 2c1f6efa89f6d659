"""Debian 11 in a folder: glibc 2.31, a C compiler, and none of troupe's packages. Scripts have no root."""

import os
import shutil
import subprocess

from harness import ROOT

USER = 12345

# So that pip and conda reach what they reach outside.
NETWORK_FILES = ["/etc/hosts", "/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt"]
NETWORK_VARIABLES = ("PIP_", "UV_", "SSL_", "CURL_", "CONDA_", "http_proxy", "https_proxy", "no_proxy")

ENTER = """
root=$1 && shift
mount --bind "$root" "$root" && mount -t proc none "$root/proc" && mount --rbind /dev "$root/dev"
exec chroot "$@"
"""


def run_in(root, *command, env=None, user=0):
    """In namespaces of its own, so that no mount and no process outlasts it."""
    unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", ENTER, "sh", root]
    done = subprocess.run(
        [*unshare, f"--userspec={user}:{user}", root, *map(str, command)],
        env={"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin", **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=3600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


class OldSystem:
    def __init__(self, root):
        self.root = root
        packages = "--include=ca-certificates,gcc,git,libc6-dev,make"
        subprocess.run(["debootstrap", "--variant=minbase", packages, "bullseye", root], check=True)
        for path in NETWORK_FILES:
            shutil.copyfile(path, root / path[1:])
        for program in (root / "usr/bin").glob("apt*"):
            program.unlink()
        shutil.copy(shutil.which("micromamba"), root / "usr/local/bin")

        run_in(root, "useradd", "--uid", USER, "user")
        self.home = root / "home/user"
        subprocess.run(["git", "clone", "--quiet", ROOT, self.home / "troupe"], check=True)
        subprocess.run(["chown", "-R", f"{USER}:{USER}", self.home], check=True)

    def shell(self, script, **env):
        """In an empty folder."""
        passed = {name: value for name, value in os.environ.items() if name.startswith(NETWORK_VARIABLES)}
        env = {"HOME": "/home/user", **passed, **env}
        script = f'trap \'rm -rf "$here"\' EXIT; here=$(mktemp -d); cd "$here"\n{script}'
        return run_in(self.root, "bash", "-ec", script, env=env, user=USER)
