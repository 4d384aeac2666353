"""Finds an object store's credentials where obstore does not look by itself.

obstore reads variables, two kinds of Google's files, and the machine's own identity. A login
that a cloud's command line has left needs that cloud's package.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from recordfeed_engine.core.errors import PermissionDenied

Provider = Callable[[], Any]

# botocore hands out credentials that have as little as 10 minutes left.
_AWS_LIFETIME = timedelta(minutes=9)
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def _aws_provider() -> Provider | None:
    from boto3 import Session  # type: ignore[import-not-found,import-untyped,unused-ignore]
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = Session(region_name=os.environ.get("AWS_REGION"))
    if not session.get_credentials():
        return None
    return Boto3CredentialProvider(session, ttl=_AWS_LIFETIME)


def _google_provider() -> Provider:
    from google.auth import default  # type: ignore[import-untyped,import-not-found,unused-ignore]
    from obstore.auth.google import GoogleCredentialProvider

    return GoogleCredentialProvider(default(scopes=[_GOOGLE_SCOPE])[0])


def _azure_provider() -> Provider:
    from obstore.auth.azure import AzureCredentialProvider

    return AzureCredentialProvider()


@dataclass(frozen=True)
class Cloud:
    prefix: str  # of its variables
    own_variables: tuple[str, ...]  # after the prefix: those with which obstore needs no help
    login_variables: tuple[str, ...]
    login_files: tuple[str, ...]
    provider: Callable[[], Provider | None]
    advice: str

    @property
    def has_own_credentials(self) -> bool:
        values = (os.environ.get(self.prefix + name, "") for name in self.own_variables)
        return any(value.lower() not in ("", "0", "false", "no", "off", "n") for value in values)

    @property
    def has_login(self) -> bool:
        files = map(os.path.expanduser, self.login_files)
        return any(map(os.environ.get, self.login_variables)) or any(map(os.path.exists, files))

    def login_provider(self) -> Provider | None:
        """Blocks. None leaves it to obstore."""
        if self.has_own_credentials or not self.has_login:
            return None
        try:
            return self.provider()
        except ImportError:
            return None
        except Exception as failure:  # each package has errors of its own
            raise self.no_credentials(f"the login cannot be used ({failure})") from None

    def no_credentials(self, cause: str) -> PermissionDenied:
        public = f"For public data set {self.prefix}SKIP_SIGNATURE=true"
        return PermissionDenied(
            f"no credentials for ROOT: {cause}. To give some, {self.advice}. {public}"
        )


CLOUDS = {
    "s3": Cloud(
        "AWS_",
        (
            "ACCESS_KEY_ID",
            "WEB_IDENTITY_TOKEN_FILE",
            "CONTAINER_CREDENTIALS_RELATIVE_URI",
            "CONTAINER_CREDENTIALS_FULL_URI",
            "SKIP_SIGNATURE",
        ),
        ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"),
        ("~/.aws/credentials", "~/.aws/config"),
        _aws_provider,
        "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or `pip install boto3` to use ~/.aws, "
        "AWS_PROFILE or `aws sso login`",
    ),
    "gs": Cloud(
        "GOOGLE_",
        (
            *("SERVICE_ACCOUNT", "SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT_KEY"),
            *("BEARER_TOKEN", "SKIP_SIGNATURE"),
        ),
        ("GOOGLE_APPLICATION_CREDENTIALS",),
        ("~/.config/gcloud/application_default_credentials.json",),
        _google_provider,
        "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS; an "
        "external_account or impersonation file needs `pip install 'google-auth[requests]'`",
    ),
    "az": Cloud(
        "AZURE_",
        (
            *("STORAGE_ACCOUNT_KEY", "STORAGE_ACCESS_KEY", "STORAGE_MASTER_KEY"),
            *("STORAGE_SAS_KEY", "STORAGE_SAS_TOKEN", "STORAGE_TOKEN"),
            *("STORAGE_CLIENT_SECRET", "CLIENT_SECRET", "FEDERATED_TOKEN_FILE"),
            *("FABRIC_SESSION_TOKEN", "USE_AZURE_CLI", "STORAGE_USE_EMULATOR", "SKIP_SIGNATURE"),
        ),
        ("AZURE_CONFIG_DIR",),
        ("~/.azure/azureProfile.json",),
        _azure_provider,
        "set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN; to use `az login`, set "
        "AZURE_USE_AZURE_CLI=true or `pip install azure-identity`",
    ),
}
