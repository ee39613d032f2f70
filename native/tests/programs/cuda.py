"""The stand-in driver, for test programs in any Python. Like PyTorch, ctypes drops the GIL."""

import ctypes

driver = ctypes.CDLL("libcuda.so.1")

init = driver.standin_init
sync = driver.standin_sync
capture = driver.standin_capture  # adds the kernel at this place to the one graph
free = driver.standin_free  # takes this many nanoseconds
poll = driver.standin_poll  # and so does this
load = driver.standin_load  # is slow, as a launch named "held up" is
slow_copy = driver.standin_slow_copy  # so are these
slow_memset = driver.standin_slow_memset
create_context = driver.standin_create_context
begin_capture = driver.standin_begin_capture
profiler = driver.standin_profiler
failed_launch = driver.standin_failed_launch
pop = driver.standin_pop
raw_launch = driver.standin_launch
raw_launch.argtypes = [ctypes.c_char_p, ctypes.c_uint64]

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 8
PAGEABLE, PINNED, DEVICE = 1, 2, 3


def launch(name, gpu_ns=1000):
    raw_launch(name.encode(), gpu_ns)


def launch_on(stream, context=0, is_extended=False):
    driver.standin_launch_on(stream, context, is_extended)


def graph(name, kernels):
    driver.standin_graph(name.encode(), kernels)


def copy(kind, source, target, size):
    driver.standin_copy(kind, source, target, ctypes.c_uint64(size))


def memset(size):
    driver.standin_memset(ctypes.c_uint64(size))


def push(name):
    return driver.standin_push(name.encode())


def calls_of(function):
    return ctypes.CDLL("libcupti.so.13").standin_calls_of(function.encode())


def is_tracing():
    return bool(ctypes.CDLL("libcupti.so.13").standin_is_tracing())


def traces_peer_copies():
    return bool(ctypes.CDLL("libcupti.so.13").standin_traces_peer_copies())


def start_another_profiler():
    ctypes.CDLL("libcupti.so.13").standin_start_another_profiler()
