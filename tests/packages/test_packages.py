"""Each way of installing troupe on the system's libraries, outside the checkout. git gives HEAD."""

import os
import sys

from harness import BUILD, ROOT
from installed import assert_usable, shell

UV = ROOT / "build/tools/bin/uv"


def test_the_python_package(tmp_path):
    shown = shell(
        f"""
        {sys.executable} -m venv env && . env/bin/activate
        {UV} pip install git+file://{ROOT} lightning
        cp -r {ROOT}/examples/{{pytorch,table}} .
        troupe run table/job.yaml
        troupe run -n 2 -- python pytorch/own_gpt.py --steps 2 && test -s model.pt
        python pytorch/convnet.py --steps 150
        """,
        tmp_path,
    )
    assert "results in runs/shapes-1" in shown and float(shown.split("accuracy ")[-1][:5]) > 0.7


def test_a_clone(tmp_path):
    shell(
        f"""
        git clone file://{ROOT} clone
        cmake -S clone -B clone/build -G Ninja -DBUILD_TESTING=OFF -DTROUPE_CUDA=OFF
        cmake --build clone/build
        cmake --install clone/build --prefix prefix && rm -rf clone
        """,
        tmp_path,
    )
    assert_usable(tmp_path / "prefix", tmp_path)


def test_the_deb(tmp_path):
    package = max(BUILD.glob("troupe_*.deb"), key=os.path.getmtime)
    needs = shell(f"dpkg-deb --field {package} Depends && dpkg-deb --extract {package} root", tmp_path)
    assert (
        all(name in needs for name in ("libgrpc", "libprotobuf-c", "libblis", "libevent"))
        and "cuda" not in needs
    )
    assert_usable(tmp_path / "root/usr", tmp_path)
