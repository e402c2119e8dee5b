"""Tells whether a request is signed, since an edit would break its signature, and signs Bedrock's requests again."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from otel_budget._util.patch import Args, patch
from otel_budget._util.recent import Recent

_SIGNING_NAME = re.compile(r"signature|digest|hmac|md5|sha-?\d|checksum|(^|[-_])(sign|sig|hash)($|[-_])")
_SIGNING_SCHEME = re.compile(r"signature|hmac|^(aws4|hawk|digest|oauth )", re.I)
_AWS_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=([^,]+), SignedHeaders=([^,]+),")

_signers: Recent[str, Any] = Recent(100)  # botocore's, by key id, day, region and service


@lru_cache(maxsize=512)
def _is_for_signing(name: str) -> bool:
    return _SIGNING_NAME.search(name) is not None


def is_signed(headers: Mapping[str, str], query: str) -> bool:
    """Whether a header or a query parameter looks like a signature. `headers` has its names in lower case."""
    names = *headers, *(field.partition("=")[0] for field in query.lower().split("&"))
    authorization = headers.get("authorization", "")
    is_token = authorization.startswith("Bearer ")
    return any(map(_is_for_signing, names)) or (not is_token and bool(_SIGNING_SCHEME.search(authorization)))


def aws_signer(headers: Mapping[str, str]) -> Any:
    """The botocore signer that signed these headers, if we saw it do so."""
    found = _AWS_SIGNATURE.match(headers.get("authorization", ""))
    return found and _signers.get(found[1])


def sign_again(signer: Any, url: str, headers: Mapping[str, str], content: bytes) -> dict[str, str]:
    """The headers to replace, for an edited request to Bedrock from an SDK that signed it with botocore."""
    found = _AWS_SIGNATURE.match(headers["authorization"])
    assert found is not None
    current = {**headers, "content-length": str(len(content))}
    signed = {name: current[name] for name in found[2].split(";") if name in current}
    request = sys.modules["botocore.awsrequest"].AWSRequest("POST", url, signed, content)
    signer.add_auth(request)
    return {name.lower(): value for name, value in request.headers.items()}


def install(module_name: str) -> None:
    patch(sys.modules[module_name].SigV4Auth, "add_auth", _remember_signer)


def _remember_signer(wrapped: Any, signer: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    result = wrapped(*args, **kwargs)
    is_for_models = args and signer._service_name.startswith(("bedrock", "sagemaker", "aws-external-anthropic"))
    if is_for_models and (found := _AWS_SIGNATURE.match(args[0].headers.get("Authorization") or "")):
        _signers.put(found[1], signer)
    return result
