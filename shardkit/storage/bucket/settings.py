"""Each cloud's credentials and endpoint, where obstore does not read the standard source itself."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import boto3
import botocore.session
from obstore.auth.boto3 import Boto3CredentialProvider

from shardkit.errors import ShardkitError

# botocore renews temporary credentials no later than 10 minutes before they expire. obstore's
# default would keep them for 30.
_CREDENTIAL_LIFETIME = timedelta(minutes=9)
# The Azure CLI's variables and the fields of a connection string, as obstore's settings.
_AZURE_VARIABLES = {"AZURE_STORAGE_ACCOUNT": "account_name", "AZURE_STORAGE_KEY": "account_key"}
_AZURE_CONNECTION_FIELDS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "BlobEndpoint": "endpoint",
    "SharedAccessSignature": "sas_key",
}


def read_store_settings(scheme: str) -> dict[str, Any]:
    """Return keyword arguments for obstore's `from_url`."""
    if scheme == "s3":
        return _read_s3_settings()
    return {"config": _read_azure_config()} if scheme == "az" else {}


def _read_s3_settings() -> dict[str, Any]:
    """boto3 finds the credentials, so that they are the ones that the AWS CLI would use."""
    if os.environ.get("AWS_ENDPOINT_URL_S3") == "":  # obstore reads it, and panics.
        raise ShardkitError("AWS_ENDPOINT_URL_S3 is empty. Unset it, or set it to a URL.")
    botocore_session = botocore.session.get_session()
    session = boto3.Session(botocore_session=botocore_session)
    profile = botocore_session.get_scoped_config()
    services = botocore_session.full_config.get("services", {}).get(profile.get("services"), {})
    config = {
        "region": os.environ.get("AWS_REGION") or session.region_name,
        "endpoint": os.environ.get("AWS_ENDPOINT_URL")
        or os.environ.get("AWS_ENDPOINT")
        or services.get("s3", {}).get("endpoint_url")
        or profile.get("endpoint_url"),
    }
    settings: dict[str, Any] = {"config": {key: value for key, value in config.items() if value}}
    if ca_bundle := botocore_session.get_config_variable("ca_bundle"):
        settings["client_options"] = {"root_certificate": Path(ca_bundle).read_bytes()}
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true"):
        return settings
    if session.get_credentials() is None:
        raise ShardkitError(
            "There are no AWS credentials. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY. For a public bucket, set AWS_SKIP_SIGNATURE=true."
        )
    provider = Boto3CredentialProvider(session, ttl=_CREDENTIAL_LIFETIME)
    provider.config = {}  # It has botocore's region, which ignores AWS_REGION.
    provider()  # An expired login fails here, with botocore's own message.
    return settings | {"credential_provider": provider}


def _read_azure_config() -> dict[str, str]:
    config = {key: os.environ[name] for name, key in _AZURE_VARIABLES.items() if name in os.environ}
    return config | _parse_connection_string(os.environ.get("AZURE_STORAGE_CONNECTION_STRING", ""))


def _parse_connection_string(text: str) -> dict[str, str]:
    fields = dict(field.strip().split("=", 1) for field in text.split(";") if "=" in field)
    config = {key: fields[name] for name, key in _AZURE_CONNECTION_FIELDS.items() if name in fields}
    if "endpoint" in config:
        # A string with a signature has no AccountName, which obstore requires.
        host = urlsplit(config["endpoint"]).hostname or ""
        config.setdefault("account_name", host.partition(".")[0])
    elif fields.keys() >= {"AccountName", "EndpointSuffix"}:  # National clouds have their own.
        config["endpoint"] = f"https://{fields['AccountName']}.blob.{fields['EndpointSuffix']}"
    return config
