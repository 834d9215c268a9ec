"""What each client library raises, and what is made of it."""

import httpx
import pytest
from botocore import exceptions as botocore
from huggingface_hub import errors as hub
from huggingface_hub.utils import hf_raise_for_status
from s3fs.errors import translate_boto_error

from trainer import InputError
from trainer.storage.retries import diagnose, with_retries


def from_s3(status, code, operation="GetObject"):
    answer = {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(botocore.ClientError(answer, operation))


def from_the_hub(status, **headers):
    client = __import__(hub.HfHubHTTPError.__mro__[1].__module__)  # httpx, or its successor
    with pytest.raises(hub.HfHubHTTPError) as raised:
        hf_raise_for_status(client.Response(status, headers=headers, request=client.Request("GET", "http://127.0.0.1")))
    return raised.value


def from_gcs(name, **attributes):
    """As gcsfs/retry.py defines them. The library is no extra of ours."""
    return type(name, (Exception,), {"__module__": "gcsfs.retry", **attributes})()


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (botocore.EndpointConnectionError(endpoint_url="a"), "passing"),
        (botocore.ConnectionClosedError(endpoint_url="a"), "passing"),
        (botocore.ResponseStreamingError(error="a"), "passing"),
        (botocore.IncompleteReadError(actual_bytes=1, expected_bytes=2), "passing"),
        (botocore.NoCredentialsError(), "denied"),
        (from_s3(503, "SlowDown"), "passing"),
        (from_s3(400, "RequestTimeout"), "passing"),
        (from_s3(400, "ExpiredToken"), "denied"),
        (from_s3(404, "NoSuchKey"), "missing"),
        (from_s3(501, "NotImplemented"), "lasting"),
        (httpx.RemoteProtocolError("peer closed the connection"), "passing"),
        (httpx.ConnectError("refused"), "passing"),
        (httpx.UnsupportedProtocol("a"), "lasting"),
        (from_the_hub(429), "passing"),
        (from_the_hub(401, **{"X-Error-Code": "GatedRepo"}), "denied"),
        (hub.OfflineModeIsEnabled(), "lasting"),
        (OSError("Forbidden: b/bucket/o\nno right"), "denied"),
        (ValueError("Bad Request: b/bucket/o\ninvalid"), "lasting"),
        (from_gcs("HttpError", code=503, message="busy"), "passing"),
        (from_gcs("HttpError", code=401, message="Anonymous caller"), "denied"),
        (from_gcs("ChecksumError"), "passing"),
        (KeyError("a bug"), "unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_each_librarys_errors_are_known(error, kind):
    assert diagnose(error).kind == kind


def test_a_denied_abort_does_not_hide_the_failure_that_led_to_it():
    denied = from_s3(403, "AccessDenied", "AbortMultipartUpload")
    denied.__context__ = from_s3(500, "InternalError", "UploadPart")
    assert diagnose(denied).kind == "passing"


def test_the_hubs_pause_is_kept_and_its_refusal_names_the_token():
    assert diagnose(from_the_hub(429, **{"Retry-After": "7"})).asked_wait == 7

    def attempt():
        raise from_the_hub(403)

    with pytest.raises(InputError, match="HF_TOKEN"):
        with_retries("hf://datasets/owner/rows/a.jsonl", attempt)
