"""Telling a store's errors apart: outages to wait for, and permanent failures to explain."""

import errno
from typing import Any

from fedloom.core.errors import DiskFull, InputError, RunError
from fedloom.core.retry import root_cause

S3_BUSY = {"RequestTimeout", "IncompleteBody", "InternalError", "SlowDown"}
_S3_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientCapacity"}


class NotImplementedByServer(RunError):
    """A server that speaks S3 lacks a feature that the request needs."""


class NotRemoved(RunError):
    """The store has kept something that it was asked to remove, as when we lack the right to delete."""


def bucket_of(url: str) -> str:
    """The address of the bucket that an s3:// address lies in."""
    return "/".join(url.split("/")[:3])


def is_transient_status(status: int) -> bool:
    """Whether a request that got this HTTP status may succeed if it is repeated."""
    return status in (408, 409, 429) or (status >= 500 and status not in (501, 505))


def explain_local(error: Exception, path: str) -> Exception | None:
    """An error for the user in place of a folder's own, if there is a better one."""
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
        return InputError(f"Cannot use {path}: {error.strerror}. Fix that, or give another --store.")
    return None


def explain_s3(error: Exception, path: str) -> Exception | None:
    """An error for the user in place of s3fs's own. An outage, and a blob that exists or does not, are left alone."""
    from botocore.exceptions import NoCredentialsError, ParamValidationError, PartialCredentialsError

    bucket = bucket_of(path)
    status, code = _answer(error)
    if code == "PreconditionFailed":
        return FileExistsError(path)
    if code in _S3_FULL:
        return DiskFull(bucket)
    if code in ("NoSuchBucket", "InvalidBucketName") or isinstance(error, ParamValidationError):
        return InputError(f"There is no bucket {bucket}. Create it, or check its name and AWS_ENDPOINT_URL.")
    if isinstance(error, OSError) and error.filename:  # the local end of a copy
        return RunError(f"Cannot use {error.filename}: {error.strerror}.")
    if isinstance(error, PermissionError | NoCredentialsError | PartialCredentialsError):
        return InputError(f"Cannot use {path} ({error}). Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    if status == 501:
        return NotImplementedByServer(f"The server of {bucket} lacks a feature of S3 ({root_cause(error)}).")
    if isinstance(error, FileNotFoundError | FileExistsError | RunError) or is_outage(error):
        return None
    return RunError(
        f"Cannot use {path} ({root_cause(error)}). Check AWS_ENDPOINT_URL, AWS_DEFAULT_REGION and AWS_PROFILE."
    )


def is_outage(error: BaseException) -> bool:
    """Whether an error of s3fs may pass with time."""
    import aiohttp
    from botocore import exceptions

    if isinstance(error, InputError | RunError):
        return False
    status, code = _answer(error)
    if status:
        # S3 reports a stalled or cut upload with status 400, and may report a failure after a 200.
        return is_transient_status(status) or code in S3_BUSY
    unreachable = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
    return isinstance(error, (*unreachable, aiohttp.ClientError, ConnectionError, TimeoutError))


def _answer(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and S3's error code, if the server answered."""
    response: Any = getattr(error.__cause__ or error, "response", None) or {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    code = response.get("Error", {}).get("Code")
    return status, code
