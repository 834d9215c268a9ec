"""Which failures of a server pass, for every client library, and the retries of a read. It imports none of them."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple, TypeVar

from trainer.credentials import without_credentials
from trainer.errors import InputError, TrainerError
from trainer.messages import warn
from trainer.process import progress

T = TypeVar("T")
Kind = Literal["passing", "denied", "missing", "lasting", "unknown"]
HUB_ACCESS = "Check the name, ask for access on its page, and then set HF_TOKEN or run `hf auth login`"
_QUIET_SECONDS, _LONGEST_WAIT_SECONDS = 10, 600
_NAMES_BY_KIND: dict[Kind, str] = {
    "lasting": """aiohttp.InvalidURL aiohttp.ClientConnectorCertificateError httpx.UnsupportedProtocol
        huggingface_hub.OfflineModeIsEnabled botocore.ParamValidationError gcsfs.NonRetryableError""",
    "denied": """botocore.NoCredentialsError botocore.PartialCredentialsError botocore.ProfileNotFound botocore.SSOError
        botocore.TokenRetrievalError google.DefaultCredentialsError huggingface_hub.GatedRepoError
        datasets.DatasetNotFoundError""",
    "passing": """aiohttp.ClientError asyncio.IncompleteReadError httpx.TransportError httpx.DecodingError
        botocore.ConnectionError botocore.HTTPClientError botocore.IncompleteReadError botocore.FlexibleChecksumError
        botocore.CredentialRetrievalError gcsfs.ChecksumError requests.RequestException google.TransportError
        google.RefreshError""",
}
"""Error classes by their package. httpx2, which the Hub's client uses, has those of httpx."""
# S3 sends these with a status that otherwise means a wrong request.
_PASSING_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody", "OperationAborted", "ConditionalRequestConflict"}
_PASSING_CODES |= {"Throttling", "ThrottlingException", "PriorRequestNotComplete"}


class Failure(NamedTuple):
    kind: Kind
    cause: str
    is_remote: bool = True
    """It surely comes from the network or a server."""
    status: int | None = None
    asked_wait: float = 0.0
    is_a_timeout: bool = False


def diagnose(error: BaseException) -> Failure:
    """By the first error in the chain that says most, since each library wraps those of the next."""
    chain = list(_chain(error))
    if error.__context__ and any(getattr(own, "operation_name", "") == "AbortMultipartUpload" for own in chain):
        return diagnose(error.__context__)  # s3fs was clearing up after that one, which takes a right of its own
    is_a_timeout = any("Timeout" in kind.__name__ for own in chain for kind in type(own).__mro__)
    for own in chain:
        if status := _status_of(own):
            is_denied = isinstance(error, PermissionError)  # as s3fs has it for an expired token, whose status is 400
            words = getattr(own, "message", None) or (str(error).strip() or repr(error)).splitlines()[0]
            kind = "denied" if is_denied else _kind_of_an_answer(own, status)
            return Failure(kind, _plain(f"{status} {words}"), True, status, _asked_wait(own), is_a_timeout)
        names = {f"{k.__module__.partition('.')[0].removesuffix('2')}.{k.__name__}" for k in type(own).__mro__}
        for kind, listed in _NAMES_BY_KIND.items():
            if not names.isdisjoint(listed.split()):
                return Failure(kind, _described(own), is_a_timeout=is_a_timeout)
    is_remote = isinstance(error, ConnectionError | TimeoutError)
    return Failure(_kind_of_a_plain(chain), _described(error), is_remote, is_a_timeout=is_a_timeout)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status_of(error: Any) -> int | None:
    """Where botocore, httpx, aiohttp and gcsfs each keep it."""
    response, package = getattr(error, "response", None), type(error).__module__.partition(".")[0]
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        own = getattr(error, {"aiohttp": "status", "gcsfs": "code"}.get(package, ""), None)
        status = getattr(response, "status_code", own)
    return int(status) if str(status).isdecimal() and int(status) >= 300 else None


def _kind_of_an_answer(error: Any, status: int) -> Kind:
    code = error.response.get("Error", {}).get("Code") if isinstance(getattr(error, "response", None), dict) else None
    if code in _PASSING_CODES or status in (408, 425, 429) or (status >= 500 and status not in (501, 505)):
        return "passing"
    return "denied" if status in (401, 403) else "missing" if status in (404, 410) else "lasting"


def _kind_of_a_plain(chain: list[BaseException]) -> Kind:
    error = chain[-1] if isinstance(chain[0], FileNotFoundError) else chain[0]  # fsspec's word for any failure
    if isinstance(error, PermissionError) or (type(error) is OSError and str(error).startswith("Forbidden")):
        return "denied"  # the second is gcsfs's 403
    if isinstance(error, FileNotFoundError):
        return "missing"
    if isinstance(error, IsADirectoryError | ImportError) or getattr(error, "errno", None) == errno.ENOSYS:
        return "lasting"
    if isinstance(error, ValueError) and str(error).startswith("Bad Request"):  # gcsfs's 400
        return "lasting"
    return "passing" if isinstance(error, OSError) else "missing" if error is not chain[0] else "unknown"


def _described(error: BaseException) -> str:
    return _plain(f"{type(error).__name__}: {str(error) or 'no answer'}")


def _plain(text: str) -> str:
    return without_credentials(" ".join(text.split())).rstrip(". ")[:300]


def _asked_wait(error: Any) -> float:
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    asked = headers.get("Retry-After", "")
    with suppress(ValueError):
        seconds = float(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time.time()
        return min(seconds, _LONGEST_WAIT_SECONDS)
    return 0


def with_retries(name: str, attempt: Callable[[], T], most: int | None = None) -> T:
    if not (given := os.environ.get("TRAINER_RETRIES") or str(most or 10)).isdecimal():
        raise InputError(f"TRAINER_RETRIES is {given!r}. Set it to a whole number, such as 10")
    with progress.waiting_for(f"the server of {name}"):
        result = _with_retries(name, attempt, int(given))
    progress.made()
    return result


def _with_retries(name: str, attempt: Callable[[], T], retries: int) -> T:
    began, has_warned = time.monotonic(), False
    for failures in range(retries + 1):
        try:
            return attempt()
        except TrainerError:
            raise
        except Exception as error:
            if (failure := diagnose(error)).kind == "unknown":
                raise
        if failure.kind != "passing":
            raise _refusal(name, failure)
        if failures < retries:
            wait = max(min(30, 0.1 * 2**failures), failure.asked_wait)
            if not has_warned and time.monotonic() - began + wait > _QUIET_SECONDS:
                has_warned = True
                warn(f"cannot read {name} for now: {failure.cause}. It is tried {retries - failures} more time(s)")
            time.sleep(wait)
    raise TrainerError(
        f"cannot read {name}: {failure.cause}, {retries + 1} times in a row. Checkpoints are untouched; "
        "give the same command when the server is back"
    )


def _refusal(name: str, failure: Failure) -> InputError:
    remedy = "Check the address"
    if failure.kind == "denied":
        remedy = HUB_ACCESS if name.startswith("hf://") else "Check the credentials and their rights"
    if "OfflineMode" in failure.cause:
        return InputError(f"{name} is not in the cache, and HF_HUB_OFFLINE is set. Start once without it")
    problem = f"{name} answered" if failure.status else f"cannot read {name}:"
    return InputError(f"{problem} {failure.cause}. {remedy}")
