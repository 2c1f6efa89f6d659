"""The signature guard, at compile time and at load."""

import re
import shutil
import subprocess

import pytest
from harness import GPT, ROOT, assert_same_training, example, probe

COMPILERS = ["gcc", "clang", "g++"]


def compile_plugin(project, source, compiler="gcc", include=ROOT / "include"):
    language = "c++" if "++" in compiler else "c"
    command = [
        compiler,
        "-shared",
        "-fPIC",
        "-Wall",
        "-I",
        include,
        "-x",
        language,
        "-",
        "-o",
        "libreport.so",
    ]
    text = f"#include <troupe/callback.h>\n{source}\n"
    return subprocess.run(command, input=text, cwd=project.folder, capture_output=True, text=True)


def report(parameters="void *self, troupe_trainer *trainer", hook="on_train_epoch_end"):
    return (
        f'static troupe_status report({parameters}) {{ troupe_log(trainer, "here", 1); return TROUPE_OK; }}\n'
        f'TROUPE_CALLBACK("report", TROUPE_HOOK({hook}, report));'
    )


@pytest.mark.parametrize("compiler", COMPILERS)
def test_both_forms_of_on_train_epoch_end_are_called(project, compiler):
    for outputs in ("", ", const troupe_outputs *outputs"):
        built = compile_plugin(project, report(f"void *self, troupe_trainer *trainer{outputs}"), compiler)
        assert (built.returncode, built.stderr) == (0, "")
        assert project.train(callbacks=["./libreport.so"]).column("step", "metric") == [4, 8]


RIGHT = "void *self, troupe_trainer *trainer"


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    "source",
    [
        report(f"{RIGHT}, int outputs"),
        report(f"{RIGHT}, troupe_outputs *outputs"),
        report(f"{RIGHT}, const troupe_outputs *outputs, int more"),
        report(f"{RIGHT}, ..."),
        report("troupe_trainer *trainer"),
        report("troupe_trainer *trainer, void *self"),
        report(RIGHT).replace("static troupe_status", "static double"),
    ],
    ids=["type", "const", "count", "variadic", "too few", "order", "return"],
)
def test_a_wrong_signature_does_not_compile_and_the_forms_are_named(project, compiler, source):
    built = compile_plugin(project, source, compiler)
    assert built.returncode != 0
    assert "hook on_train_epoch_end" in built.stderr
    form = "[troupe_status (void *, troupe_trainer *{})]".format
    forms = f"{form('')} {form(', const troupe_outputs *')}"
    assert f"must be one of {forms}" in built.stderr


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("source", "named"),
    [
        (report(hook="on_epoch_end"), "on_epoch_end"),
        (report(f"{RIGHT}, const troupe_outputs *outputs", hook="on_train_end"), "hook on_train_end"),
        (
            'static troupe_status f() { return 0; }\nTROUPE_CALLBACK("r", TROUPE_HOOK(setup, f));',
            "hook setup",
        ),
        (
            report("int self, troupe_trainer *trainer").replace(
                ", report)", ", (troupe_status(*)(void *, troupe_trainer *))report)"
            ),
            "error",
        ),
    ],
    ids=["misspelt", "another hook's form", "no prototype", "cast"],
)
def test_other_mistakes_do_not_compile(project, compiler, source, named):
    built = compile_plugin(project, source, compiler)
    assert built.returncode != 0
    assert named in built.stderr


@pytest.mark.parametrize("headers", sorted((ROOT / "tests/abi").iterdir()), ids=lambda path: path.name)
def test_plugins_built_against_each_released_header_keep_working(project, headers):
    for source in (ROOT / "examples/callback/good_enough.c", ROOT / "tests/abi/1.1/residual.c"):
        name = source.stem
        command = ["cc", "-shared", "-fPIC", "-I", headers, source, "-o", f"{name}.so"]
        subprocess.run(command, cwd=project.folder, check=True)
        assert (
            f"{name}, ABI {headers.name} "
            in project.command("plugin", "inspect", f"{name}.so").finish().stdout
        )

    shape = {"inputs": 4, "classes": 3}
    old = project.train(model={"plugin": "./residual.so", **shape}, callbacks=["./good_enough.so"])
    new = project.train(model=example("residual", **shape), callbacks=[example("good_enough")])
    assert old.model_bytes() == new.model_bytes()
    assert old.metric("epoch_loss") == new.metric("epoch_loss") != []


def test_the_gpt2_of_abi_1_1_gives_the_bytes_of_todays(project):
    """It composes each layer from the plain kernels itself."""
    headers = ROOT / "tests/abi/1.1"
    command = ["cc", "-shared", "-fPIC", "-I", headers, headers / "gpt2.c", "-lm", "-o", "gpt2.so"]
    subprocess.run(command, cwd=project.folder, check=True)
    job = {**GPT, "trainer__precision": "bf16", "trainer__max_steps": 3}
    assert_same_training(project.train(**job, model__plugin="./gpt2.so"), project.train(**job))


def test_a_new_project_builds_and_runs_at_once(project):
    project.command("plugin", "new", "my-hook").finish()
    made = subprocess.run(["make", "-C", project.folder / "my-hook", "run"], capture_output=True, text=True)
    assert made.returncode == 0 and "warning" not in made.stderr, made.stderr
    assert "above_target" in made.stderr

    shown = project.command("plugin", "inspect", "my-hook/libmy-hook.so").finish().stdout
    assert re.search(r"on_train_epoch_end +troupe_status \(void \*, troupe_trainer \*\)", shown)
    assert "already exists" in project.command("plugin", "new", "my-hook").finish(2).stderr


def test_a_crash_while_a_plugin_is_checked_names_it(project):
    source = """static troupe_status make(void **self, troupe_options *options) { __builtin_abort(); }
        TROUPE_CALLBACK("report", TROUPE_HOOK(create, make));"""
    assert compile_plugin(project, source).returncode == 0
    assert "callback report: hook create crashed with SIGABRT" in project.refusal(
        callbacks=["./libreport.so"]
    )


@pytest.mark.parametrize(
    ("header", "old", "new", "message"),
    [
        ("plugin.h", "ABI_MAJOR 1", "ABI_MAJOR 2", "ABI version: expected 1."),
        (
            "callback.h",
            "OUTPUTS (void *, troupe_trainer *, const",
            "OUTPUTS (void *, troupe_trainer *,",
            "hook on_train_epoch_end: expected",
        ),
    ],
)
def test_a_plugin_built_against_other_headers_is_refused_before_step_1(project, header, old, new, message):
    include = shutil.copytree(ROOT / "include", project.folder / "include")
    path = include / "troupe" / header
    path.write_text(path.read_text().replace(old, new))
    outputs = ", troupe_outputs *outputs" if header == "callback.h" else ""
    built = compile_plugin(project, report(f"void *self, troupe_trainer *trainer{outputs}"), include=include)
    assert built.returncode == 0, built.stderr
    assert f"libreport.so: {message}" in project.refusal(callbacks=["./libreport.so"])


def test_what_is_not_a_callback_is_refused(project):
    assert compile_plugin(project, "int nothing;").returncode == 0
    assert "is not a troupe plugin" in project.refusal(callbacks=["./libreport.so"])
    (project.folder / "cut.so").write_bytes((project.folder / "libreport.so").read_bytes()[:5000])
    assert "cut.so: the library is truncated" in project.refusal(callbacks=["./cut.so"])
    assert "invalid ELF header" in project.refusal(callbacks=["./x.npy"])
    assert "expected a model plugin, found a callback plugin" in project.refusal(model=probe())
