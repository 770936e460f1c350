"""The Hub's refusals, with no Hub."""

from huggingface_hub.utils import httpx


def hub_error(kind):
    return kind("refused", response=httpx.Response(404, request=httpx.Request("HEAD", "http://hub.invalid")))
