"""Spare CPUs compile the bytecode that an image lacks before the launcher needs it."""

import random
import sys
import textwrap
import time

import psutil
import pytest
from support import MAIN, last_json, off_and_on, run, run_code

from tools.cpu_server import CPU_ENVIRON
from tools.environments import python_for

SPELLINGS = (
    "import library.{0}",
    "import os, library.{0} as other",
    "from library import {0}",
    "from . import {0} as other  # a comment, with a comma",
    "from .{0} import VALUE",
    "from library import (\n    os,  # why\n    {0},\n)",
    "try:\n    from . import {0}\nexcept ImportError:\n    pass",
)
NOT_RUN = (
    "def later(\n    value,\n):\n\n    import library.{0}",
    "if TYPE_CHECKING:\n    from . import {0}",
    "# import library.{0}",
)


@pytest.mark.parametrize("seed", range(4))
def test_the_guess_is_what_python_imports(seed, tmp_path):
    draw = random.Random(seed)
    (package := tmp_path / "library").mkdir()
    names = [f"part{number}" for number in range(40)]
    for number, name in enumerate(["__init__", *names]):
        others = draw.sample(names[number:], min(3, len(names) - number))
        spellings = SPELLINGS + NOT_RUN * bool(number)
        lines = [draw.choice(spellings).format(each) for each in others]
        source = "\n".join(["import os", "TYPE_CHECKING = VALUE = False", *lines, ""])
        (package / f"{name}.py").write_text(source, newline=draw.choice(["\n", "\r\n"]))
    program = """
        import json, sys
        from sglfix.fixes.lean_imports.likely_imports import likely_imports
        guessed = [each.name for each in likely_imports("library", set())]
        assert "library" not in sys.modules
        import library
        print(json.dumps([[n for n in each if "library" in n] for each in (guessed, sys.modules)]))
    """
    guessed, real = last_json(run_code(sys.executable, program, PYTHONPATH=str(tmp_path)))
    assert sorted(guessed) == sorted(real) and len(real) > 3


def compilers_after(ending, cpus, folder):
    """What a launcher has started, once it has compiled one module that imports another later."""
    (site := folder / "site-packages").mkdir(exist_ok=True)
    (site / "library.py").write_text("if False:\n    import later\n")
    (site / "later.py").touch()
    program = f"""
        import json, os, psutil, time
        from sglfix.fixes.lean_imports import Compilers, bytecode
        os.sched_getaffinity = lambda pid: range({cpus})
        bytecode.keep_compiled_modules("/sglang", Compilers("/sglang").follow)
        import library
        entries = lambda: len(os.listdir(bytecode.bytecode_folder()))
        until = time.monotonic() + (30 if {cpus} > 2 else 0.5)
        while entries() < 2 and time.monotonic() < until:
            time.sleep(0.05)
        children = psutil.Process().children(recursive=True)
        print(json.dumps([entries(), [each.pid for each in children]]), flush=True)
        {ending}
    """
    environ = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(folder)}
    return last_json(run_code(sys.executable, program, check=False, **environ))


def test_a_small_container_starts_none(tmp_path):
    assert compilers_after("", 2, tmp_path) == [1, []]


def test_they_end_with_a_killed_launcher(tmp_path):
    entries, pids = compilers_after("os.kill(os.getpid(), 9)", 6, tmp_path)
    assert entries == 2 and len(pids) == 4
    time.sleep(1)
    left = [each for each in psutil.process_iter(["status"]) if each.pid in pids]
    assert {each.info["status"] for each in left} <= {psutil.STATUS_ZOMBIE}


@pytest.mark.sglang
@pytest.mark.slow
@off_and_on
def test_the_server_s_modules_are_compiled_before_it_imports_them(toggle, tmp_path):
    launcher = """
        import json, os, sys, time
        import psutil
        os.sched_getaffinity = lambda pid: range(6)
        import sglfix, sglang
        while psutil.Process().children():
            time.sleep(0.5)
        files = []
        sys.addaudithook(lambda event, values: event == "compile" and files.append(str(values[1])))
        import sglang.srt.entrypoints.http_server
        print(json.dumps(len({each for each in files if "/sglang/" in each})))
    """
    (script := tmp_path / "sglang").write_text(textwrap.dedent(launcher))
    environ = CPU_ENVIRON | {"SGLFIX_LEAN_IMPORTS": toggle, "SGLFIX_EARLY_WORKERS": "off"}
    environ |= {"PYTHONPYCACHEPREFIX": str(tmp_path / "none"), "XDG_CACHE_HOME": str(tmp_path)}
    compiled = last_json(run(python_for(MAIN), script, "serve", "--model-path=m", **environ))
    assert compiled > 400 if toggle == "off" else compiled < 60
