"""C++ symbols as people write them, from the C++ runtime that DuckDB and Arrow need anyway."""

import ctypes
import functools
import sys
from typing import Any

RUNTIME = "libc++abi.dylib" if sys.platform == "darwin" else "libstdc++.so.6"


@functools.cache
def _demangler() -> Any:
    function = ctypes.CDLL(RUNTIME)["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    return function


@functools.lru_cache(maxsize=1 << 16)
def demangle(symbol: str) -> str:
    address = symbol.startswith("_Z") and _demangler()(symbol.encode(), None, None, None)
    if not address:
        return symbol
    name = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return name
