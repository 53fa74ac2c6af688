"""A provider's limits on the bytes and the images of a request."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from langchain_continuity.providers.media import MediaPayload

_PAYLOAD_TOO_LARGE = 413
_REQUEST_SIZE_PATTERN = re.compile(
    r"request_too_large|(?:entity|payload|content) too large|payload size exceeds", re.IGNORECASE
)
_IMAGE_COUNT_PATTERN = re.compile(
    r"many-image requests|too (?:much media|many images)|at most [0-9]+ image", re.IGNORECASE
)


class RequestLimits(NamedTuple):
    """What a provider accepts in one request, apart from tokens. The defaults are unlimited.

    Args:
        max_bytes: The size of the request body.
        max_images: The number of images.
        max_image_bytes: The size of one image, in base64.
        max_image_side: The width or height of one image, in pixels.
        many_images_count: With more images than this, `many_images_side` applies to each.
        many_images_side: The width or height of one of many images, in pixels.

    Example:
        ```python
        RequestLimits(max_bytes=10_000_000, max_images=8)
        ```
    """

    max_bytes: float = math.inf
    max_images: float = math.inf
    max_image_bytes: float = math.inf
    max_image_side: float = math.inf
    many_images_count: float = math.inf
    many_images_side: float = math.inf

    def is_oversized(self, payload: MediaPayload) -> bool:
        """Return whether `payload` is rejected even as the only one in a request."""
        if payload.byte_count > self.max_bytes:
            return True
        return payload.is_image and (
            payload.byte_count > self.max_image_bytes or payload.longest_side > self.max_image_side
        )

    def compute_utilization(self, payloads: Sequence[MediaPayload], text_bytes: int) -> float:
        """Return the largest fraction of any limit that a request with `payloads` uses."""
        images = [payload for payload in payloads if payload.is_image]
        max_images = self.max_images
        if any(image.longest_side > self.many_images_side for image in images):
            max_images = min(max_images, self.many_images_count)
        byte_count = text_bytes + sum(payload.byte_count for payload in payloads)
        return max(byte_count / self.max_bytes, len(images) / max(max_images, 1))


def is_request_size_error(error: Exception) -> bool:
    """Return whether `error` reports that the request body has too many bytes."""
    # An adapter may wrap the SDK's error, which has the status code.
    status_codes = [
        getattr(source, attribute, None)
        for source in (error, error.__cause__)
        for attribute in ("status_code", "code")
    ]
    return _PAYLOAD_TOO_LARGE in status_codes or bool(_REQUEST_SIZE_PATTERN.search(str(error)))


def is_image_count_error(error: Exception) -> bool:
    """Return whether `error` reports that the request has too many images."""
    return _IMAGE_COUNT_PATTERN.search(str(error)) is not None
