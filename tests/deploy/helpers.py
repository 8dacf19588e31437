"""What the tests of deploy/ share."""

import json
from contextlib import closing
from http.client import HTTPConnection

from tests.support.manifests import container


def variables(pod):
    return {each["name"]: each["value"] for each in container(pod).get("env", [])}


def call(address, path, body=None, **headers):
    """The status and the bytes, with no proxy between. With a body, it is a POST."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
    with closing(HTTPConnection(address, timeout=120)) as connection:
        connection.request(method, path, text, headers)
        reply = connection.getresponse()
        return reply.status, reply.read()
