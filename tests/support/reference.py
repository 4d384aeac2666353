"""The manual's option tables, made from the models. Run this module to rewrite them."""

import json
import pkgutil
import re
from pathlib import Path

from pydantic import ByteSize
from pydantic_settings import BaseSettings

PROJECT = Path(__file__).parents[2]
_TABLE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _default(field):
    if field.is_required():
        return "required"
    if isinstance(field.default, ByteSize):
        return f"`{field.default.human_readable().replace('.0', '')}`"
    return "" if field.default is None or field.default == {} else f"`{json.dumps(field.default)}`"


def table_of(model):
    is_settings = issubclass(model, BaseSettings)
    fields = model.model_fields
    own_first = sorted(fields, key=lambda name: name not in model.__annotations__ and is_settings)
    lines = [f"| {'Flag' if is_settings else 'Name'} | Default | Meaning |", "| --- | --- | --- |"]
    for name in own_first:
        label = "ROOT" if name == "root" else "--" + name.replace("_", "-") if is_settings else name
        if fields[name].description or not is_settings:
            lines.append(f"| `{label}` | {_default(fields[name])} | {fields[name].description} |")
    return "\n".join(lines) + "\n"


def with_current_tables(text):
    return _TABLE.sub(lambda m: m[1] + table_of(pkgutil.resolve_name(m[2])) + m[3], text)


if __name__ == "__main__":
    for page in PROJECT.glob("docs/*.md"):
        page.write_text(with_current_tables(page.read_text()))
