"""Binding on real SGLang: failure, strict mode, late imports, and what status reports."""

import ast
import json
import shutil
import textwrap

import pytest
from support import LIGHTEST, SimulatedGpu, last_json, replace_in, run_code, sglfix

from tools import ROOT
from tools.environments import NEWEST, python_for
from tools.releases import source_of

pytestmark = pytest.mark.sglang

# Another patch package gets to DeepSeek's attention first, and leaves nothing to rewrite.
RIVAL = """
    import wrapt
    wrapt.register_post_import_hook(
        lambda m: setattr(m.DeepseekV2AttentionMLA, "forward_absorb", lambda *args: None),
        "sglang.srt.models.deepseek_v2",
    )
"""


@pytest.fixture
def in_sglang(tmp_path):
    gpu = SimulatedGpu(LIGHTEST, tmp_path)

    def run(*parts, **options):
        code = "".join(map(textwrap.dedent, parts))
        return run_code(gpu.python, code, **(gpu.environ | options))

    return run


def test_a_failed_fix_is_undone_and_the_other_stays(in_sglang):
    result = in_sglang(
        RIVAL,
        """
        import json, sglfix, sglang, torch
        import sglang.srt.model_executor.cuda_graph_runner as runner

        wrapped = runner.patch_model, torch.cuda.CUDAGraph.capture_begin
        import sglang.srt.models.deepseek_v2
        now = runner.patch_model, torch.cuda.CUDAGraph.capture_begin
        assert now == tuple(function.__wrapped__ for function in wrapped)
        print(json.dumps(sglfix.status()["fixes"]))
        """,
        SGLFIX_LEAN_CAPTURE="off",  # It wraps patch_model too.
    )
    fixes = last_json(result)
    assert fixes["capture-state"]["binding"] == "failed"
    assert set(fixes["capture-state"]["targets"].values()) == {"unbound"}
    assert fixes["graph-eviction"]["binding"] == "bound"
    assert "capture-state failed to bind" in result.stderr
    assert "forward_absorb has been replaced by other code" in result.stderr


def test_strict_mode_gets_past_the_model_registry(in_sglang):
    code = "import sglfix, sglang.srt.models.registry as r; print([*r.ModelRegistry.models])"
    result = in_sglang(RIVAL, code, check=False, SGLFIX_STRICT="1")
    assert (result.returncode, result.stdout) == (1, "")
    assert "refusing to start" in result.stderr


@pytest.mark.parametrize("strict", ["0", "1"])
def test_strict_mode_refuses_an_install_that_cannot_be_fixed(strict, tmp_path):
    shutil.copytree(source_of(LIGHTEST), tmp_path / "site")
    runner = tmp_path / "site/sglang/srt/model_executor/cuda_graph_runner.py"
    replace_in(runner, "recapture_if_needed", "renamed")
    environ = {"PYTHONPATH": str(tmp_path / "site"), "SGLFIX_ENABLE": "1", "SGLFIX_STRICT": strict}
    result = run_code(python_for(LIGHTEST), "import sglang", check=False, **environ)
    assert result.returncode == int(strict)
    assert "recapture_if_needed has moved or gone" in result.stderr


def test_strict_mode_refuses_a_misspelt_toggle():
    environ = {"SGLFIX_ENABLE": "1", "SGLFIX_STRICT": "1", "SGLFIX_CAPTURE_STATE": "of"}
    result = run_code(python_for(LIGHTEST), "import sglang", check=False, **environ)
    assert result.returncode == 1
    assert "refusing to start" in result.stderr


def test_a_late_import_repairs_aliases_and_status_notices_a_replacement(in_sglang):
    result = in_sglang("""
        import json
        import sglang.srt.model_executor.cuda_graph_runner as runner
        import sglang.srt.models.deepseek_v2 as deepseek
        deepseek.an_alias = runner.patch_model
        method = deepseek.DeepseekV2AttentionMLA.forward_absorb
        lines = {line for *_, line in method.__code__.co_lines()}

        import sglfix
        assert deepseek.an_alias is runner.patch_model
        assert "_sglfix_in_compiled_pass" in method.__code__.co_names
        assert {line for *_, line in method.__code__.co_lines()} == lines
        states = [sglfix.status()["fixes"]["capture-state"]["binding"]]
        runner.patch_model = runner.patch_model.__wrapped__
        print(json.dumps([*states, sglfix.status()["fixes"]["capture-state"]["binding"]]))
    """)
    assert last_json(result) == ["late", "replaced"]


def test_status_shows_a_fork_apart_and_a_worker_that_was_not_reached(in_sglang):
    result = in_sglang("""
        import os, subprocess, sys, sglfix, sglang, torch
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        graph.capture_end()
        stray = subprocess.Popen(["sglang::stray", "60"], executable="sleep")
        if os.fork() == 0:
            subprocess.run([sys.executable, "-m", "sglfix", "status", str(os.getppid()), "--json"])
            os._exit(0)
        os.wait()
        stray.kill()
    """)
    parent, stray, child = json.loads(result.stdout)["processes"]
    assert [each["fixes"]["capture-state"]["acted"] for each in (parent, child)] == [1, 0]
    assert (stray["name"], stray["enabled"]) == ("sglang::stray", False)
    assert sglfix("status", parent["pid"], check=False).returncode == 1


@pytest.mark.parametrize("release", [LIGHTEST, "0.5.12", NEWEST])
def test_dynamo_runs_our_wrappers(release):
    """Dynamo skips wrapt's function wrappers without a word, so ours must be plain functions."""
    code = """
        import types, torch
        from sglfix.patching.site import Site

        module = types.ModuleType("module")
        exec("def function(x): return x + 2", vars(module))
        site = Site(module, "function")
        site.wrap(lambda original: lambda *args, **kwargs: original(*args) + 100)
        compiled = torch.compile(lambda x: module.function(x), backend="eager", fullgraph=True)
        print(type(module.function) is types.FunctionType, compiled(torch.ones(1)).item())
    """
    assert run_code(python_for(release), code).stdout.split() == ["True", "103.0"]


def test_the_package_uses_wrapt_for_import_hooks_only():
    uses = {
        node.attr
        for path in (ROOT / "sglfix").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "wrapt"
    }
    assert uses == {"register_post_import_hook"}
    assert not any("from wrapt" in path.read_text() for path in (ROOT / "sglfix").rglob("*.py"))
