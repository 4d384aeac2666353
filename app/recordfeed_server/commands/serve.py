"""`recordfeed serve`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer
from pydantic import ByteSize, ValidationError

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.limits import Limits
from recordfeed_server.logs import configure_logs
from recordfeed_server.server import Server
from recordfeed_server.settings import Settings

Command = TypeVar("Command", bound=Callable[..., None])


def with_setting_flags(command: Command) -> Command:
    """Gives a command one flag for each setting, in place of its `**flags`."""
    own = inspect.signature(command).parameters.values()
    parameters = [parameter for parameter in own if parameter.kind != parameter.VAR_KEYWORD]
    for name in sorted(Settings.model_fields, key=lambda name: name in Limits.model_fields):
        field, flag = Settings.model_fields[name], "--" + name.replace("_", "-")
        if field.description is None:
            continue
        default = (
            field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
        )
        shown = f"{field.description} [RECORDFEED_{name.upper()}" + (
            f"; default: {default}]" if default else "]"
        )
        kind = bool if field.annotation is bool else str
        annotation = (
            typer.Argument(help=shown)
            if name == "root"
            else typer.Option(flag, help=shown, show_default=False)
        )
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, annotation],
            )
        )
    setattr(command, "__signature__", inspect.Signature(parameters))  # noqa: B010
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def read_settings(flags: dict[str, Any]) -> Settings:
    """Flags win over variables. The error holds no input, which could be the token."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        where = "".join(
            f"--{name} or RECORDFEED_{name.upper()}: " for name in map(str, problem["loc"][:1])
        )
        flag, _, rest = where.partition(" ")
        message = f"{flag.replace('_', '-')} {rest}{problem['msg'].removeprefix('Value error, ')}"
        raise InvalidArgument(message.strip()) from None


def start_server(settings: Settings) -> Server:
    try:
        server = Server(settings)
        server.config.load()
    except OSError as error:
        raise InvalidArgument(
            f"cannot serve on {settings.host}, port {settings.port}: {error}"
        ) from None
    return server


@with_setting_flags
def serve(**flags: Any) -> None:
    """Serve the record files under ROOT. RECORDFEED_TOKEN sets the bearer token."""
    settings = read_settings(flags)
    configure_logs(settings.log_format)
    start_server(settings).run()
