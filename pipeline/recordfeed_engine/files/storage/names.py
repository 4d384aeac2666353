"""What a file's name says about whether it holds records."""

import re
from functools import lru_cache

_EXTENSION = re.compile(
    r"(jsonl?|txt|md|rst|ya?ml|toml|xml|html?|csv|tsv|log|py|sh|ipynb|pdf|png|jpe?g|pb|pbtxt|proto"
    r"|crc|md5|sha\d*|idx|index|tfindex|lock|metadata|parquet|np[yz]|pkl|zip|tar|db|ini"
    r"|cfg|conf|config|textproto|gin|vocab|model|safetensors|pth?|h5|pickle"
    r"|gif|svg|webp|tgz|7z|rar|sig|asc|torrent|sqlite|done|success|identifier)$",
    re.IGNORECASE,
)
_BARE_NAME = re.compile(
    r"(readme|licen[sc]e|notice|done|manifest|checksums?|(md5|sha\d*)sums"
    r"|success|copying|citation|authors|changelog|version|makefile|icon\r)$",
    re.IGNORECASE,
)
_LONGEST_ENDING = 12
_COMPRESSED = frozenset({"gz", "bz2", "zst", "xz", "lz4", "snappy", "deflate"})
_FOLDER_MARKER = "_$folder$"  # from Hadoop's and EMR's S3 file systems
_JOB_MARKER = re.compile(r"_(SUCCESS|(started|committed)_\w+)\Z")
_RECORDS = re.compile(r"\.(tfrecords?|tfrec|tfr|records?)\b|\d-of-\d", re.IGNORECASE)


def is_hidden(name: str) -> bool:
    """Never data, unless a pattern spells it out."""
    return name[0] == "." or (name[0] == "_" and bool(_JOB_MARKER.match(name)))


def is_side_name(name: str) -> bool:
    """Such as `README`, `dataset_info.json` or `d_$folder$`."""
    stem, dot, extension = name.rpartition(".")
    if dot and extension.lower() in _COMPRESSED:
        _, dot, extension = stem.rpartition(".")
    if len(extension) <= _LONGEST_ENDING and _is_side_ending(extension, bool(dot)):
        return True
    return name.endswith(_FOLDER_MARKER)


@lru_cache(maxsize=256)  # it is asked about every file, and a dataset has few endings
def _is_side_ending(ending: str, is_extension: bool) -> bool:
    return bool((_EXTENSION if is_extension else _BARE_NAME).match(ending))


def is_doubtful(name: str) -> bool:
    """Data only if its bytes say so."""
    return is_side_name(name) or (name[0] == "_" and not _RECORDS.search(name))
