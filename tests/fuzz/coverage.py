"""Finds the kernels that the fuzzing has not run.

A kernel is loaded at its first call. So in a process that has done nothing but fuzz, the loaded
kernels are the ones that ran.
"""

from numba.core.dispatcher import Dispatcher

from recordfeed_engine.core.kernel_cache import all_kernels

READ_NO_UNTRUSTED_BYTES = {
    "formats.ops.kernels.shuffle_like_tensorflow": "It permutes indexes, from a count and seeds.",
    "files.reading.kernels.checksum": "It is given only bytes that are being written.",
    "order.buffer_kernels.find_held": "It reads the shuffle buffer's own table.",
    "order.buffer_kernels.move_held": "It copies checked records by the sizes in that table.",
}


def unfuzzed_kernels():
    """The names of those that neither ran nor are listed above."""
    kernels = {_name(kernel._dispatcher): kernel._dispatcher for kernel in all_kernels()}
    assert READ_NO_UNTRUSTED_BYTES.keys() <= kernels.keys(), "a listed kernel is gone"
    ran = {dispatcher for dispatcher in kernels.values() if dispatcher.signatures}
    waiting = list(ran)
    while waiting:  # a kernel that only other kernels call is compiled into them, and never loaded
        function = waiting.pop().py_func
        named = map(function.__globals__.get, function.__code__.co_names)
        callees = {each for each in named if isinstance(each, Dispatcher)} - ran
        ran |= callees
        waiting += callees
    return sorted(kernels.keys() - set(map(_name, ran)) - READ_NO_UNTRUSTED_BYTES.keys())


def _name(dispatcher):
    return f"{dispatcher.py_func.__module__.partition('.')[2]}.{dispatcher.__name__}"
