"""Each job's secret is derived from one key, so the operator need not read users' Secrets."""

import base64
import hmac
import secrets

from spmdjob.api_server import Api, ApiError, core_path


async def load_key(api: Api, namespace: str, name: str) -> bytes:
    """The operator makes the key itself: one from the chart would change at each rendering."""
    stored = await api.get(core_path(namespace, "secrets", name))
    if stored is None:
        secret = {
            "metadata": {"name": name},
            "immutable": True,
            "stringData": {"key": secrets.token_hex(32)},
        }
        stored = await api.request("POST", core_path(namespace, "secrets"), secret)
    if "key" not in stored.get("data", {}):
        raise ApiError(422, f"the Secret {name} has no entry named key; delete it")
    return base64.b64decode(stored["data"]["key"])


def job_secret(key: bytes, job_uid: str) -> str:
    return hmac.new(key, job_uid.encode(), "sha256").hexdigest()
