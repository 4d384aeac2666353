"""How a server is set up. Each setting is a flag and a `RECORDFEED_` variable."""

import hashlib
import ipaddress
import os
import socket
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, FilePath, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from recordfeed_engine.core.limits import GIB, MIB, Limits
from recordfeed_engine.core.machine import IS_FREE_THREADED, usable_memory
from recordfeed_engine.core.private_folders import close_to_others

_USUAL_MEMORY_LIMIT = 4 * GIB
# For the process itself. Free-threaded Python's allocator keeps more of what has been freed.
_BESIDE_THE_LIMIT = GIB if IS_FREE_THREADED else 512 * MIB


def default_memory_limit(memory: int) -> int:
    """A quarter of so much memory, but 4 GiB if that is more and leaves the process its room."""
    return max(memory // 4, min(_USUAL_MEMORY_LIMIT, memory - _BESIDE_THE_LIMIT))


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def default_state_folder() -> Path:
    states = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(os.path.realpath(Path(states, "recordfeed")))


class Settings(BaseSettings, Limits):
    model_config = SettingsConfigDict(
        env_prefix="RECORDFEED_", env_ignore_empty=True, hide_input_in_errors=True
    )

    root: str = Field(default=".", description="A folder or object-store URL. It is only read.")
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 picks a free port.")
    state_dir: str | None = Field(
        default=None,
        description="Where snapshots and indexes are kept. By default, in ~/.local/state.",
    )
    threads: int | None = Field(
        default=None, gt=0, description="Worker threads. By default, the CPUs that may be used."
    )
    follow_symlinks: bool = Field(default=False, description="Follow links that leave ROOT.")
    token: SecretStr | None = None  # no flag, since command lines are visible to other users
    no_auth: bool = Field(default=False, description="Admit anyone who can connect, with no token.")
    primary: str | None = Field(
        default=None,
        pattern=r"^https?://[^\s/]+\S*$",
        description="Behind a balancer: the URL of the server for named streams and snapshots.",
    )
    tls_cert: FilePath | None = Field(default=None, description="A PEM certificate chain.")
    tls_key: FilePath | None = Field(default=None, description="Its key, if in a separate file.")
    log_format: Literal["text", "json"] = Field(default="text", description="`text` or `json`.")

    def model_post_init(self, _: object) -> None:
        if "memory_limit" not in self.model_fields_set:
            self.memory_limit = ByteSize(default_memory_limit(usable_memory()))
            self.model_fields_set.remove("memory_limit")  # each node of a cluster finds its own

    def state_folder(self) -> Path | None:
        """Where snapshots are kept. None if the default folder would lie under ROOT."""
        if self.state_dir:
            return Path(os.path.abspath(os.path.expanduser(self.state_dir)))
        root = self.root.rstrip("/") if "://" in self.root else os.path.realpath(self.root)
        # One for each ROOT, so that a server never shows what was made of another's data.
        own = hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
        folder = default_state_folder() / own
        return None if folder.is_relative_to(root) else folder

    def index_folder(self) -> Path | None:
        """Where indexes are kept. By default all ROOTs share it, since they may share files."""
        state = self.state_folder()
        return state and (state if self.state_dir else state.parent) / "index"

    def primary_elsewhere(self) -> str | None:
        """The primary's URL, unless it names this host, so that all replicas can be set alike."""
        host = urlsplit(self.primary or "").hostname or ""
        is_here = host.partition(".")[0] == socket.gethostname().lower().partition(".")[0]
        return None if is_here else self.primary

    def protect_state(self) -> None:
        """Close what is stored already to other accounts. A --state-dir may have other uses, so
        there only the server's own folders are closed."""
        if indexes := self.index_folder():
            close_to_others(indexes if self.state_dir else default_state_folder())

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.token is not None and not self.token.get_secret_value().strip():
            raise ValueError("RECORDFEED_TOKEN is blank")
        if not (self.token or self.no_auth or is_loopback(self.host)):
            raise ValueError(
                f"anyone who can reach {self.host} could read the data: "
                "set RECORDFEED_TOKEN, or pass --no-auth"
            )
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        return self
