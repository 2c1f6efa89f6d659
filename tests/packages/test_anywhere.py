"""The wheel, and builds without root or apt, on older systems. A clone has what is committed."""

import os
import re
import shutil
import zipfile

import pytest
from harness import BUILD, Project
from old_system import OldSystem, run_in

CONDA = BUILD / "conda/build"

# conda's Python brings a new libstdc++. Without it PyTorch loads the system's old one, as for most users.
VIRTUAL_ENVIRONMENT = """
micromamba create --quiet --yes --prefix ./python --channel conda-forge python=$PYTHON 'libsqlite=*=*_10*' >&2
rm -f python/lib/libstdc++*
python/bin/python -m venv env && . env/bin/activate
"""

NATIVE_JOB = """
troupe run ~/troupe/examples/table/job.yaml --set workers=2 --set backend=gloo
troupe plugin new fresh && make -C fresh run
"""

PYTORCH_JOB = """
cat >train.py <<'END'
import torch, troupe

x = torch.linspace(-1, 1, 64)[:, None]
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, 3 * x), batch_size=4, shuffle=True)
loop = troupe.Loop(model, optimizer, loader)
for epoch in loop.epochs(20):
    for step in loop.steps():
        for x, y in step:
            step.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
loop.print(f"slope {model.weight.item():.2f}")
END
troupe run -n 2 -- python train.py
"""


@pytest.fixture(scope="module")
def wheel():
    return max((BUILD / "dist").glob("troupe-*.whl"), key=os.path.getmtime)


@pytest.fixture(scope="module")
def system(tmp_path_factory, wheel):
    system = OldSystem(tmp_path_factory.mktemp("system") / "root")
    shutil.copy(wheel, system.home)
    yield system
    shutil.rmtree(system.root)


def assert_trained_natively(shown):
    assert "results in runs/shapes-1" in shown and "results in runs/fresh-1" in shown


def test_auditwheel_has_passed_it_for_every_python(wheel):
    assert wheel.name.endswith("-cp311-abi3-manylinux_2_28_x86_64.whl")


def test_nothing_in_it_is_looked_for_where_it_was_built(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if bytes(BUILD / "conda") in archive.read(name)] == []


def test_it_trains_on_glibc_2_28_itself(wheel, tmp_path):
    """With the libraries of AlmaLinux 8 that the compiler's sysroot has, and no Python."""
    shutil.copytree(CONDA / "x86_64-conda-linux-gnu/sysroot/lib64", tmp_path / "lib64", symlinks=True)
    for library in ("libgcc_s.so.1", "libz.so.1"):
        shutil.copy(CONDA / "lib" / library, tmp_path / "lib64")
    for folder in ("dev", "proc"):
        (tmp_path / folder).mkdir()
    shutil.unpack_archive(wheel, tmp_path, "zip")
    (tmp_path / "troupe/_native/bin/troupe").chmod(0o755)
    Project(tmp_path)

    assert "release version 2.28" in run_in(tmp_path, "/lib64/libc.so.6")
    assert "8 steps" in run_in(tmp_path, "/troupe/_native/bin/troupe", "run", "job.yaml")


def test_it_works_without_pytorch_or_cuda(system):
    shown = system.shell(
        f"""{VIRTUAL_ENVIRONMENT}
        pip install --quiet --no-deps ~/troupe-*.whl
        troupe doctor
        {NATIVE_JOB}
        native=$(echo $PWD/env/lib/*/site-packages/troupe/_native)
        cp ~/troupe/examples/actors/count.c .
        cc count.c -I$native/include -L$native/lib -Wl,-rpath,$native/lib -ltroupe -o count
        ldd -r count $native/bin/troupe | grep -v site-packages
        """,
        PYTHON="3.12",
    )
    assert_trained_natively(shown)
    assert "needs cuBLAS and NCCL" in shown and "undefined" not in shown
    from_system = set(re.findall(r"^\t(lib[\w+]+)", shown, re.MULTILINE))
    assert from_system <= {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libz"}


@pytest.mark.parametrize(
    ("python", "torch", "module"), [("3.11", "torch==2.10.0", "cuda12.so"), ("3.14", "torch", "cuda.so")]
)
def test_it_uses_pytorchs_cuda_libraries(system, python, torch, module):
    shown = system.shell(
        f"""{VIRTUAL_ENVIRONMENT}
        pip install --quiet uv && uv pip install --quiet --no-cache ~/troupe-*.whl {torch}
        LD_DEBUG=files troupe doctor 2>loaded
        grep -o 'calling init: .*/\\(devices\\|nvidia\\)/.*' loaded
        {NATIVE_JOB}
        {PYTORCH_JOB}
        python -c 'import troupe; print("task", troupe.get(troupe.remote(abs).remote(-7)))'
        echo 'import six; print("six", six.__version__)' >uses_six.py
        troupe run -n 1 --set 'requirements=[six==1.16.0]' -- python uses_six.py
        """,
        PYTHON=python,
    )
    assert "cuda      not available: no NVIDIA driver" in shown
    assert re.findall(r"devices/(cuda\w*\.so)$", shown, re.MULTILINE) == [module]
    assert_trained_natively(shown)
    assert "slope 3.00" in shown and "six 1.16.0" in shown and "task 7" in shown


def test_pip_builds_a_git_url(system):
    shown = system.shell(
        f"""{VIRTUAL_ENVIRONMENT}
        pip install --quiet --no-deps git+file://$HOME/troupe
        {NATIVE_JOB}
        """,
        PYTHON="3.13",
        TROUPE_CUDA="OFF",  # ./dev wheel has built those modules already
    )
    assert_trained_natively(shown)


def test_dev_builds_a_clone(system):
    script = "git clone --quiet ~/troupe clone; clone/dev build"
    assert_trained_natively(system.shell(f"{script}\nPATH=$PWD/clone/build/bin:$PATH {NATIVE_JOB}"))
