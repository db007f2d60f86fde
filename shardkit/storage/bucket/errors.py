"""Translating obstore's errors into messages that never contain a credential.

obstore quotes the request's URL, which can be signed, and the response's body, in which S3 repeats
the access key and the session token. Of a failed request, only the status and error code are kept.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from shardkit.errors import ShardkitError, format_error
from shardkit.storage.bucket.url import BucketUrl

_SECRET_VARIABLE_PATTERN = re.compile(r"(AWS|AZURE|GOOGLE)_\w*(KEY|SECRET|TOKEN|STRING)\w*")
_MISSING_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
_REGION_CODES = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_CREDENTIAL_VARIABLES = {
    "s3": "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}


class BucketError(ShardkitError):
    """A request failed."""


class ObjectNotFoundError(BucketError):
    """The bucket exists, but the object does not."""


class ObjectChangedError(BucketError):
    """A conditional request failed, because the object is not the expected version."""


class RejectedRequestError(BucketError):
    """The request is invalid. Some servers report the missing source of a copy in this way."""


class InterruptedListingError(BucketError):
    """The connection dropped during a listing's response, which obstore does not retry."""


@contextmanager
def translate_bucket_errors(url: BucketUrl, action: str) -> Iterator[None]:
    """Raise any error as a `BucketError` that starts with "Cannot {action} {url}"."""
    try:
        yield
    except ShardkitError:
        raise
    except BaseException as error:
        # obstore panics on a setting that is invalid in a URL or header. The class is not public.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise _translate_error(error, url, f"Cannot {action} {url}") from None


def _translate_error(error: BaseException, url: BucketUrl, prefix: str) -> BucketError:
    text = str(error)
    status_match = re.search(r"status code: (\d{3})", text)
    code_match = re.search(r"<Code>(\w{1,64})</Code>", text)
    status = int(status_match[1]) if status_match else 0
    code = code_match[1] if code_match else ""
    detail = f"{status} {code}".strip()
    credential_advice = f"Check the credentials ({_CREDENTIAL_VARIABLES[url.scheme]})"
    if not isinstance(error, Exception):
        return BucketError(
            f"{prefix}: a setting is malformed. {credential_advice} for line breaks, and that the "
            "endpoint starts with https:// or http://."
        )
    if code in _MISSING_BUCKET_CODES:
        return BucketError(
            f"{prefix}: the bucket {url.bucket} does not exist. Check its name and the endpoint."
        )
    if code in _REGION_CODES or "redirect without LOCATION" in text:
        return BucketError(f"{prefix}: the bucket is in another region. Set AWS_REGION to it.")
    if "token request" in text.lower():
        return BucketError(f"{prefix}: no access token was issued. {credential_advice}.")
    if status == 404:
        return ObjectNotFoundError(f"{prefix}: it does not exist, or was deleted ({detail}).")
    if status in (409, 412) or type(error).__name__ in ("AlreadyExistsError", "PreconditionError"):
        return ObjectChangedError(
            f"{prefix}: it changed while this command was running. Run the command again."
        )
    if status in (401, 403):
        return BucketError(
            f"{prefix}: access was denied ({detail}). {credential_advice} and their permissions."
        )
    if status == 501:
        return BucketError(
            f"{prefix}: the server does not implement the request ({detail}). Writing needs "
            "conditional writes and copies. Write to a directory, and upload it with another tool."
        )
    if status == 429 or status >= 500:
        return BucketError(
            f"{prefix}: the server is throttling requests or failing ({detail}), and retries "
            "failed too. Run the command again later."
        )
    if status:
        return RejectedRequestError(f"{prefix}: the server rejected the request ({detail}).")
    if "HTTP error" in text:
        error_type = InterruptedListingError if "list response body" in text else BucketError
        cause = "the server's TLS certificate is not trusted"
        if "InvalidCertificate" not in text:
            cause = "the connection failed or timed out, and retries failed too"
        return error_type(f"{prefix}: {cause}. Check the network and the endpoint.")
    return BucketError(f"{prefix}: {format_error(Exception(_redact_secrets(text)))}")


def _redact_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if value and _SECRET_VARIABLE_PATTERN.fullmatch(name):
            text = text.replace(value, f"<{name}>")
    return re.sub(r"https?://\S+", "<URL>", text)
