"""The Hub client's timeouts."""

from huggingface_hub import constants

_MAX_TIMEOUT_SECONDS = 24 * 24 * 3600


def cap_timeouts() -> None:
    """Limit the client's timeouts to `_MAX_TIMEOUT_SECONDS`.

    Mirrors recommend timeouts of decades, but the client connects through epoll, which overflows at
    2**31 ms. Its downloads ignore a timeout argument, so this changes its global settings.
    """
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
