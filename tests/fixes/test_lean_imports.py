"""A start imports its own model alone, and every architecture still resolves."""

import sys

import pytest
from support import MAIN, cpu_evidence, last_json, off_and_on, ran_on_cpu, run_code
from watched_starts import shares_starts, watched_start

from tools.cpu_server import CPU_ENVIRON
from tools.environments import python_for


@shares_starts
@pytest.mark.parametrize("release", cpu_evidence("lean-imports", "every-model"))
def test_a_start_imports_few_models(release):
    stock, fixed = (watched_start(release, each).of_kind("model file") for each in ("off", "auto"))
    assert len(fixed) < 50 < 150 < len(stock)


def registry_after(release, toggle, names=None, **environ):
    program = f"""
        import gc, json
        import sglfix, sglang
        from sglang.srt.models.registry import ModelRegistry
        names = {names!r} or list(ModelRegistry.get_supported_archs())
        classes = {{name: repr(ModelRegistry.resolve_model_cls(name)[0]) for name in names}}
        actions = sglfix.status()["fixes"]["lean-imports"]["actions"]
        print(json.dumps([classes, list(actions), gc.isenabled()]))
    """
    environ |= {"SGLFIX_LEAN_IMPORTS": toggle, **CPU_ENVIRON}
    return last_json(run_code(python_for(release), program, **environ))


@pytest.mark.sglang
@pytest.mark.slow
@pytest.mark.parametrize("release", ran_on_cpu("lean-imports", "every-model"))
def test_every_architecture_resolves_to_the_same_class(release):
    stock, _, _ = registry_after(release, "off")
    fixed, actions, collects = registry_after(release, "auto", list(stock))
    assert fixed == stock and len(stock) > 100
    assert "models imported on demand" in actions and collects


@pytest.mark.sglang
@pytest.mark.slow
def test_an_external_package_still_adds_its_models(tmp_path):
    (package := tmp_path / "own_models").mkdir()
    (package / "__init__.py").touch()
    (package / "own.py").write_text("class OwnModel: pass\nEntryClass = OwnModel\n")
    environ = {"PYTHONPATH": str(tmp_path), "SGLANG_EXTERNAL_MODEL_PACKAGE": "own_models"}
    classes, *_ = registry_after(MAIN, "auto", ["OwnModel", "LlamaForCausalLM"], **environ)
    assert "own_models.own.OwnModel" in classes["OwnModel"]
    assert "llama.LlamaForCausalLM" in classes["LlamaForCausalLM"]


def test_bytecode_is_kept_and_never_stale_or_damaged(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "__pycache__").touch()  # As in a read-only image, Python can keep none here.
    program = """
        import json, sys
        from sglfix.fixes.lean_imports.bytecode import keep_compiled_modules
        keep_compiled_modules("/sglang")
        files = []
        sys.addaudithook(lambda event, values: event == "compile" and files.append(values[1]))
        import library
        print(json.dumps([library.VALUE, library.__file__ in files]))
    """

    def value_and_whether_compiled():
        environ = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path)}
        return last_json(run_code(sys.executable, program, **environ))

    (site / "library.py").write_text("VALUE = 1")
    assert [value_and_whether_compiled() for _ in range(2)] == [[1, True], [1, False]]
    (entry,) = (tmp_path / "sglfix/bytecode").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert value_and_whether_compiled() == [1, True]
    (site / "library.py").write_text("VALUE = 2")
    assert value_and_whether_compiled() == [2, True]


@pytest.mark.sglang
@off_and_on
def test_scikit_learn_is_imported_when_it_is_called(toggle, tmp_path):
    for name, text in {
        "sklearn/__init__.py": "",
        "sklearn/metrics.py": "def roc_curve(*values): return values",
        "scikit_learn-1.0.dist-info/METADATA": "Name: scikit-learn\nVersion: 1.0",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    program = """
        import json, sys
        import sglfix, sglang
        from transformers.generation.candidate_generator import roc_curve
        print(json.dumps(["sklearn" in sys.modules, roc_curve(1, 2)]))
    """
    environ = {"SGLFIX_LEAN_IMPORTS": toggle, "PYTHONPATH": str(tmp_path), **CPU_ENVIRON}
    assert last_json(run_code(python_for(MAIN), program, **environ)) == [toggle == "off", [1, 2]]
