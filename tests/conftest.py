import pytest
from hypothesis import settings

from tools.environments import python_for
from tools.models import checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("models"), python_for("0.4.6.post4")
    return {name: checkpoint(f"tiny-{name}", folder, 0, python) for name in ("llama", "deepseek")}
