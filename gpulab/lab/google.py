"""A VM's live state from Google's Compute API: stored outputs go stale when it restarts."""

import json
import os
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import google.auth
import google.auth.exceptions
import google.oauth2.credentials
import requests
from google.auth.transport.requests import AuthorizedSession

from gpulab.errors import GpulabError
from gpulab.lab.outputs import Lab

COMPUTE = "https://compute.googleapis.com/compute/v1/"
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
LOG_IN = "Log in with: gcloud auth application-default login"


@dataclass(frozen=True)
class Vm:
    status: str
    address: str | None
    seconds_since_start: float


class Compute:
    def __init__(self, lab: Lab) -> None:
        # The same variables steer Google's Pulumi provider.
        endpoint = os.environ.get("GOOGLE_COMPUTE_CUSTOM_ENDPOINT", COMPUTE).rstrip("/")
        self._url = f"{endpoint}/projects/{lab.project}/zones/{lab.zone}/instances/{lab.instance}"
        self._session = AuthorizedSession(_credentials())

    def vm(self) -> Vm | None:
        """None if it has been deleted."""
        instance = self._get("")
        if instance is None:
            return None
        access = instance["networkInterfaces"][0].get("accessConfigs") or [{}]
        started = instance.get("lastStartTimestamp")
        age = time.time() - datetime.fromisoformat(started).timestamp() if started else 0
        return Vm(instance["status"], access[0].get("natIP"), age)

    def host_keys(self) -> list[str]:
        """In base64. The VM publishes them while it first boots."""
        attributes = self._get("/getGuestAttributes", queryPath="hostkeys/") or {}
        return [item["value"] for item in attributes.get("queryValue", {}).get("items", [])]

    def _get(self, path: str, **query: str) -> dict[str, Any] | None:
        try:
            response = self._session.get(self._url + path, params=query, timeout=20)
        except google.auth.exceptions.RefreshError as error:
            raise GpulabError("Google refused your credentials.", LOG_IN, str(error)) from error
        except (requests.RequestException, google.auth.exceptions.TransportError) as error:
            raise GpulabError(
                "Google's Compute API does not answer.", "Check your network.", str(error)
            ) from error
        if response.status_code == 404:
            return None
        if not response.ok:
            raise GpulabError(
                f"Google's Compute API answered {response.status_code} {response.reason}.",
                f"Use the account that ran `pulumi up`. {LOG_IN}",
                response.text[:1000],
            )
        return dict(response.json())


def _credentials() -> Any:
    """Not google.auth.default(): its last resort is to ask a metadata server."""
    if token := os.environ.get("GOOGLE_OAUTH_ACCESS_TOKEN"):
        return google.oauth2.credentials.Credentials(token)
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config/gcloud")
    source = (
        os.environ.get("GOOGLE_CREDENTIALS")
        or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        or str(gcloud / "application_default_credentials.json")
    )
    try:
        text = source if source.lstrip().startswith("{") else Path(source).read_text()
        return google.auth.load_credentials_from_dict(json.loads(text), scopes=SCOPES)[0]
    except (OSError, ValueError, google.auth.exceptions.DefaultCredentialsError) as error:
        raise GpulabError(
            "No usable Google credentials were found, so the lab's address is unknown.", LOG_IN
        ) from error
