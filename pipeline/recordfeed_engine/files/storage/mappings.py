"""Maps local files into memory, and keeps the server alive when a mapped file is cut short.

Reading a mapped page that its file no longer has, or that the disk cannot deliver, raises SIGBUS,
which would end the process. The handler here replaces that whole mapping with zeros and lets the
thread go on. Zeros fail every checksum, and whoever meets a bad checksum then looks at the file.
"""

import ctypes
import mmap
import platform
import resource
import signal
import sys
import weakref
from contextlib import suppress
from functools import cache

import numpy as np
from llvmlite import binding as llvm

from recordfeed_engine.core.native.files import HAS_STATX
from recordfeed_engine.core.native.jit import Bytes

# The layouts of `struct sigaction` and `siginfo_t` that are used below are these systems'.
CAN_MAP = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64") and HAS_STATX

_MOST_MAPPINGS = 16_384  # a quarter of what Linux allows a process by default
_MAP_FIXED, _SA_SIGINFO, _MADV_POPULATE_READ = 0x10, 4, 22
_SIGACTION_WORDS, _SIGACTION_FLAGS = 19, 17

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_int64
_libc.mmap.argtypes = [ctypes.c_int64] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_int64] * 2
_libc.madvise.argtypes = [ctypes.c_int64] * 2 + [ctypes.c_int]

# Each mapping's address and size, where the handler can find them. A free row has size 0.
_guarded = np.zeros((_MOST_MAPPINGS, 2), np.uint64)
_free_rows = list(reversed(range(_MOST_MAPPINGS)))
_previous_action = (ctypes.c_int64 * _SIGACTION_WORDS)()

# A signal handler cannot run Python. This one is written in LLVM's assembly language, which
# compiles in milliseconds, where Numba would delay the first batch by a second.
_HANDLER = """
declare i64 @mmap(i64, i64, i32, i32, i32, i64)
declare i32 @sigaction(i32, i64, i64)
declare i32 @raise(i32)

define void @on_bus_error(i32 %signal, ptr %info, ptr %context) {{
start:
  %address_field = getelementptr i8, ptr %info, i64 16
  %address = load i64, ptr %address_field
  %table = inttoptr i64 {table} to ptr
  br label %compare
compare:  ; Is the faulting address within this row's mapping?
  %row = phi i64 [0, %start], [%next_row, %advance]
  %first_field = getelementptr [2 x i64], ptr %table, i64 %row, i64 0
  %size_field = getelementptr [2 x i64], ptr %table, i64 %row, i64 1
  %size = load volatile i64, ptr %size_field
  %first = load volatile i64, ptr %first_field
  %offset = sub i64 %address, %first
  %is_within = icmp ult i64 %offset, %size
  br i1 %is_within, label %replace, label %advance
advance:
  %next_row = add i64 %row, 1
  %has_more = icmp ult i64 %next_row, {rows}
  br i1 %has_more, label %compare, label %pass_on
replace:  ; Map zeros over it. The faulting instruction then runs again.
  %mapped = call i64 @mmap(i64 %first, i64 %size, i32 {protection}, i32 {flags}, i32 -1, i64 0)
  %worked = icmp eq i64 %mapped, %first
  br i1 %worked, label %done, label %pass_on
pass_on:  ; It is not ours, so whoever handled the signal before gets it.
  call i32 @sigaction(i32 %signal, i64 {previous}, i64 0)
  call i32 @raise(i32 %signal)
  br label %done
done:
  ret void
}}
"""


@cache
def _install_handler() -> object:
    """Returns the compiler's engine, which owns the handler's code and so must be kept."""
    source = _HANDLER.format(
        table=_guarded.ctypes.data,
        rows=_MOST_MAPPINGS,
        previous=ctypes.addressof(_previous_action),
        protection=mmap.PROT_READ,
        flags=_MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS,
    )
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    action = (ctypes.c_int64 * _SIGACTION_WORDS)(engine.get_function_address("on_bus_error"))
    action[_SIGACTION_FLAGS] = _SA_SIGINFO
    _libc.sigaction(int(signal.SIGBUS), action, _previous_action)
    return engine


def guard_mappings() -> None:
    """Call this before mapping anything, and from one thread at a time."""
    if CAN_MAP:
        _install_handler()


class Mapping:
    """A whole file, read-only. It is unmapped when neither it nor a view of it is referred to."""

    def __init__(self, address: int, size: int, row: int) -> None:
        self.address = address
        self.size = size
        self._reads_ahead = True
        self.__array_interface__ = {
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
        _guarded[row, 0] = address
        _guarded[row, 1] = size  # last, since it makes the row count
        weakref.finalize(self, _unmap, address, size, row).atexit = False

    def view(self) -> Bytes:
        return np.asarray(self)

    def bring_in(self, start: int, stop: int) -> None:
        """Wait until these bytes are in memory, so that a compute thread will not have to."""
        if not self._advise(start, stop, _MADV_POPULATE_READ):
            # Linux has had that advice since 5.14. Touching each page does the same.
            self.view()[start : stop : mmap.PAGESIZE].max(initial=0)

    def read_ahead(self, is_wanted: bool) -> None:
        """Without it, touching one record's header reads only that page from the disk."""
        if is_wanted != self._reads_ahead:
            self._reads_ahead = is_wanted
            self._advise(0, self.size, mmap.MADV_NORMAL if is_wanted else mmap.MADV_RANDOM)

    def _advise(self, start: int, stop: int, advice: int) -> bool:
        start -= start % mmap.PAGESIZE
        return not _libc.madvise(self.address + start, stop - start, advice)


def map_file(descriptor: int, size: int) -> Mapping | None:
    """None if the file system or a limit does not allow it. The descriptor may then be closed."""
    with suppress(IndexError):
        row = _free_rows.pop()
        address = _libc.mmap(0, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address != -1:
            return Mapping(address, size, row)
        _free_rows.append(row)
    return None


def _unmap(address: int, size: int, row: int) -> None:
    _guarded[row, 1] = 0
    _libc.munmap(address, size)
    _free_rows.append(row)


def disk_reads() -> int:
    """A count that grows whenever this thread has to read from a disk, by a call or a fault."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_inblock + usage.ru_majflt
