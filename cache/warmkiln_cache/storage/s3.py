"""A client of an S3 bucket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from obstore.exceptions import BaseError
from obstore.store import S3Store


def open_s3(url: str) -> S3Store:
    """Takes its endpoint, region and credentials from the AWS_* variables."""
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    endpoints = [os.environ.get(name, "") for name in names]
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return S3Store(
        bucket,
        prefix=prefix.strip("/") or None,
        client_options={
            "allow_http": any(each.startswith("http://") for each in endpoints),
            "timeout": timedelta(days=1),  # the default would cut a large blob short
            "read_timeout": timedelta(seconds=30),
        },
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
    )


def s3_headline(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:600]


@contextmanager
def s3_errors() -> Iterator[None]:
    """As the OSError that a disk would give."""
    try:
        yield
    except BaseError as error:
        raise OSError(s3_headline(error)) from None
