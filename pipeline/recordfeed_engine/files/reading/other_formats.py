"""Says what a file is that stands in a shard's place, and what to do about it."""

import re

from recordfeed_engine.core.errors import DataLoss, Error, InvalidArgument, quoted
from recordfeed_engine.files.reading.kernels import HEADER
from recordfeed_engine.files.reading.signatures import codec_of

# These may hold sound records, so `skip` must not drop them.
_UNREAD_PACKINGS = {
    rb"\xfd7zXZ\0": "compressed with xz",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18|LZ4Block": "compressed with LZ4",
    rb"\x89LZO\0": "compressed with LZO",
    rb"LZIP\x01": "compressed with lzip",
    rb"\xff\x06\0\0sNaPpY": "compressed with framed Snappy",
    rb"\x82SNAPPY\0": "compressed with snappy-java",
    rb"\x1f\x9d\x90": "compressed with Unix compress",
    rb"PK\x03\x04": "a zip archive",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb"Rar!\x1a\x07": "a RAR archive",
    rb"(?s).{257}ustar(\x0000|  \0)": "a tar archive",
}
# Hadoop's LZ4 and LZO, Brotli and the old LZMA format have no magic number.
_UNREAD_SUFFIXES = {".lz4": "LZ4", ".lzo_deflate": "LZO", ".br": "Brotli", ".lzma": "LZMA"}

_CONVERT = "convert it with `recordfeed convert`, or leave it out of the pattern"
_WRITE = "convert it with `recordfeed.Writer`, or leave it out of the pattern"
_OTHER_THINGS = {
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer; run `git lfs pull` to fetch the data",
    rb"[./\w]*/annex/objects/": "a git-annex pointer; run `git annex get` to fetch the data",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": (
        "ArrayRecord or Riegeli; convert it, or have TFDS prepare the dataset with "
        'file_format="tfrecord"'
    ),
    rb"PAR1": f"a Parquet file; {_CONVERT}",
    rb"ARROW1": f"an Arrow file; {_WRITE}",
    rb"Obj\x01": f"an Avro file; {_WRITE}",
    rb"SEQ\x06": f"a Hadoop SequenceFile; {_WRITE}",
    rb"\x0a\x23\xd7\xce": f"MXNet's RecordIO; {_WRITE}",
    rb"\x89HDF": f"an HDF5 file; {_WRITE}",
    rb"\x93NUMPY": f"a NumPy array; {_WRITE}",
    rb"SQLite format": f"an SQLite database; {_WRITE}",
    rb'(?s).{4}\0{4}\{"': f"a safetensors file; {_WRITE}",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a": f"an image; {_CONVERT}",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|error)": (
        "a web page or XML, as a failed download leaves; download it again"
    ),
    rb"\0{64}": "zeros at its start, as an unfinished copy leaves; copy or download it again",
    rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[\[{"])': f"JSON; {_CONVERT}",
    rb"[^\0-\x08\x0e-\x1f]{%d,}\Z" % HEADER: f"text; {_WRITE}",
}


def foreign_error(path: str, stored: bytes, inflated: bytes) -> Error | None:
    """For a file with no record at its start, given its head before and after inflating."""
    packing = _first_match(_UNREAD_PACKINGS, inflated, stored)
    if len(inflated) > HEADER and inflated != stored and codec_of(inflated) not in (None, "ZLIB"):
        packing = "compressed twice"
    if not packing and (thing := _first_match(_OTHER_THINGS, inflated, stored)):
        message = f"{quoted(path)} is not TFRecord but {thing}"
        return DataLoss(message, file=path, record=0, offset=0)
    for suffix, codec in _UNREAD_SUFFIXES.items():
        if not packing and path.endswith(suffix):
            packing = f"compressed with {codec}, by its name"
    return unread_error(path, packing) if packing else None


def unread_error(path: str, packing: str) -> Error:
    message = f"{quoted(path)} is {packing}, which is not read and never skipped; unpack it"
    return InvalidArgument(message, file=path)


def _first_match(names: dict[bytes, str], *starts: bytes) -> str | None:
    found = (name for start in starts for magic, name in names.items() if re.match(magic, start))
    return next(found, None)
