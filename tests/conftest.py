import os
import signal
import tempfile
from pathlib import Path

_SUPPORT = Path(__file__).parent / "support"
# Before torch is imported. One thread, since test files run side by side; and nothing leaves this machine.
os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_CONFIG_FILE=os.devnull,
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MPLBACKEND="agg",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    TOKENIZERS_PARALLELISM="false",
    PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), f"{_SUPPORT}/startup", str(_SUPPORT)])),
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some hundred processes would compile the package again
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a background job, and so would a run
_HOME = tempfile.TemporaryDirectory(prefix="trainer-tests-")
os.environ.update(TRAINER_CACHE=f"{_HOME.name}/cache", HF_HOME=f"{_HOME.name}/huggingface")

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # the other tests compare bits that only a CPU repeats by default
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left with one of them at the end."""
    longest = [
        "test_simulated",
        "test_launched_jobs",
        "test_distributed",
        "test_stores",
        "test_large_models",
        "test_objectives",
        "test_serve",
        "test_slurm",
        "test_stopping",
        "test_clusters",
        "test_fast_paths",
    ]
    items.sort(key=lambda item: longest.index(item.path.stem) if item.path.stem in longest else len(longest))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("needs a GPU, and `-m gpu`; test_simulated.py runs it on the simulated one")


@pytest.fixture
def real_data():
    if "TRAINER_TEST_DATA" not in os.environ:
        pytest.skip("TRAINER_TEST_DATA is not set")
    return Path(os.environ["TRAINER_TEST_DATA"])
