"""A process and its descendants each import a target of SGLang's, then report on sglfix."""

import json
import multiprocessing
import subprocess
import sys


def report():
    import sglang.srt.distributed.parallel_state as state

    # Read off SGLang itself, since importing sglfix to ask would turn it on.
    patched = "sglfix" in state.GroupCoordinator.graph_capture.__code__.co_filename
    status = sys.modules["sglfix"].status()["fixes"] if "sglfix" in sys.modules else None
    return {"patched": patched, "status": status}


def descend(*methods):
    print(json.dumps(report()), flush=True)
    if not methods:
        return
    if methods[0] == "subprocess":
        subprocess.run([sys.executable, __file__, *methods[1:]], check=True)
    else:
        child = multiprocessing.get_context(methods[0]).Process(target=descend, args=methods[1:])
        child.start()
        child.join()
        assert child.exitcode == 0


if __name__ == "__main__":
    descend(*sys.argv[1:])
