"""rl-control on a real server whose draft model is narrower than its target."""

import os

import pytest
import requests
from support import MAIN, off_and_on, ran_on_cpu, run_code

from tools import ROOT
from tools.cpu_server import chat_model, cpu_server
from tools.environments import NEWEST, python_for
from tools.models import CONFIGS
from tools.releases import source_of

pytestmark = [pytest.mark.sglang, pytest.mark.slow]
NORM = "model.norm.weight"


def from_files(server):
    server.post("/update_weights_from_disk", model_path=str(chat_model()))


def from_tensors(server, size=CONFIGS["tiny-chat"]["hidden_size"]):
    code = f"""
        import base64, pickle, torch
        norm = torch.full([{size}], 3.0)
        print(base64.b64encode(pickle.dumps([("{NORM}", norm)])).decode())
    """
    payload = run_code(python_for(MAIN), code).stdout.strip()
    if has_sessions := "Authorization" in server.headers:
        server.post("/begin_weight_update")
    try:
        server.post("/update_weights_from_tensor", serialized_named_tensors=[payload])
    except requests.HTTPError:
        if has_sessions:
            server.post("/end_weight_update")
        raise


UPDATES = {"draft-file-error": from_files, "draft-tensor-error": from_tensors}


@off_and_on
@pytest.mark.parametrize(
    ("defect", "release"),
    [(each, release) for each in UPDATES for release in ran_on_cpu("rl-control", each)],
)
def test_an_update_that_fits_only_the_target_is_answered(defect, release, toggle, tmp_path):
    arguments = [
        "--speculative-algorithm=STANDALONE",
        f"--speculative-draft-model-path={chat_model('tiny-narrow')}",
        "--speculative-num-steps=1",
        "--speculative-eagle-topk=1",
        "--speculative-num-draft-tokens=2",
        "--attention-backend=triton",
        "--disable-decode-cuda-graph" if release == NEWEST else "--disable-cuda-graph",
        "--skip-server-warmup",  # Only a GPU can speculate.
    ]
    environ = {"TRITON_INTERPRET": "1", "SGLFIX_RL_CONTROL": toggle}
    paths = [ROOT / "tests/uncopied", *[source_of(release)] * (release not in (MAIN, NEWEST))]
    environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    with cpu_server(release, tmp_path, *arguments, **environ) as server:
        server.wait_until_ready()
        with pytest.raises(requests.RequestException) as error:
            UPDATES[defect](server)
        if toggle == "off":
            assert "Scheduler hit an exception" in server.output()
            # An older worker dies of a missing attribute before the draft sees the tensors.
            is_early = defect == "draft-tensor-error" and release != NEWEST
            assert ("has no attribute" if is_early else "in load_weights") in server.output()
            return
        assert "draft model could not take the update" in error.value.response.text
        assert "The rest of the update was made" in error.value.response.text
        if defect == "draft-tensor-error":
            with pytest.raises(requests.HTTPError) as error:
                from_tensors(server, CONFIGS["tiny-narrow"]["hidden_size"])
            assert "The weights are unchanged" in error.value.response.text
        server.post("/flush_cache")
