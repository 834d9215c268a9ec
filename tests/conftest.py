import os
import re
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


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also the launches that repeat another's checks")


# Each of these launches has a sibling that runs by default: DDP on three processes for two, and ZeRO-3 for ZeRO-2.
_REPEATED = re.compile(
    r"test_launched_jobs\.py::.*\[zero2"
    r"|test_distributed\.py::.*\[(ddp|zero2)[-\]]"
    r"|test_large_models\.py::.*\[zero2"
    r"|test_same_bits\.py::test_any_number.*\[2-"
    r"|test_objectives\.py::test_any_launch.*\[(ddp|deepspeed)"
    r"|test_families\.py::test_any_launch.*\[ddp"
    r"|test_finetune\.py::test_any_launch.*\[(ddp|fsdp.*compile|deepspeed.*full)"
    r"|test_fast_paths\.py::test_the_head_in_chunks.*\[(ddp|deepspeed_zero2)"
    r"|test_examples\.py::test_the_launch_does_not_change.*\[ddp"
    r"|test_remedies_for_scripts\.py::test_launching.*\[(deepspeed|hsdp)"
    r"|test_scripts_that_users_have\.py::.*zero2"
    r"|test_pretraining\.py::.*\[(ddp|deepspeed)"
    r"|test_rewards\.py::test_any_launch.*\[ddp"
    r"|test_samplers\.py::test_finetune.*\[(ddp|fsdp)"
    r"|test_distributed\.py::test_one_run_passes.*\[stream"
)
# These start first, so that no worker is left with one of them at the end.
_LONGEST = [
    "simulated",
    "launched_jobs",
    "distributed",
    "stores",
    "stopping",
    "fast_paths",
    "slurm",
    "examples",
    "families",
]
_LONGEST += ["large_models", "stalls", "recipes", "tools", "edited_loop", "checkpoints", "clusters", "docs"]


def pytest_collection_modifyitems(config, items):
    repeated = [] if config.option.all else [item for item in items if _REPEATED.search(item.nodeid)]
    config.hook.pytest_deselected(items=repeated)
    order = {f"test_{name}": place for place, name in enumerate(_LONGEST)}
    kept = (item for item in items if item not in repeated)
    items[:] = sorted(kept, key=lambda item: order.get(item.path.stem, len(order)))


@pytest.fixture(autouse=True)
def signal_handlers_put_back():
    """A run leaves a handler that its task has set."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler or signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("needs a GPU, and `-m gpu`; test_simulated.py runs it on the simulated one")


@pytest.fixture
def real_data():
    if "TRAINER_TEST_DATA" not in os.environ:
        pytest.skip("TRAINER_TEST_DATA is not set")
    return Path(os.environ["TRAINER_TEST_DATA"])
