"""From LLVM assembly to a function in this process, by way of a cache on disk."""

import ctypes
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import platformdirs
from llvmlite import binding as llvm

from torchal.files import write_whole

_MOST_FILES = 512


class Kernel(NamedTuple):
    address: int
    engine: Any
    """Owns the code."""

    def call(self, *arguments: int) -> None:
        """With addresses and whole numbers. ctypes lets go of the GIL meanwhile."""
        _signature(len(arguments))(self.address)(*arguments)

    def run(self, threads: int, *arguments: int) -> None:
        """Call it on so many threads, with a counter that they share and then the `arguments`."""
        counter = ctypes.c_int64(0)
        work = partial(self.call, ctypes.addressof(counter), *arguments)
        if threads == 1:
            return work()
        with ThreadPoolExecutor(threads - 1) as pool:  # one that was kept would not survive a fork
            for _ in range(threads - 1):
                pool.submit(work)
            return work()


def cache_folder() -> Path:
    return Path(os.environ.get("TORCHAL_CACHE") or platformdirs.user_cache_dir("torchal"))


@lru_cache(maxsize=64)
def compiled(source: str) -> Kernel:
    """The function in `source` that is named `kernel`."""
    key = hashlib.sha256(repr((llvmlite.__version__, _processor(), source)).encode()).digest()
    file = cache_folder() / f"{key.hex()[:32]}.kernel"
    if (code := _read(file, key)) is None:
        code = _machine_code(source)
        with suppress(OSError):  # the next process will only have to compile it again
            _write(file, hashlib.sha256(key + code).digest() + code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Kernel(engine.get_function_address("kernel"), engine)


def _read(file: Path, key: bytes) -> bytes | None:
    """Running damaged code would end the process, so a file begins with its own checksum."""
    try:
        content = file.read_bytes()
    except OSError:
        return None
    checksum, code = content[:32], content[32:]
    return code if checksum == hashlib.sha256(key + code).digest() else None


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_whole(file, content)
    for old in sorted(file.parent.glob("*.kernel"), key=os.path.getmtime)[:-_MOST_FILES]:
        old.unlink(missing_ok=True)


def _machine_code(source: str) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code comes unrolled and vectorised, so a whole pipeline would only take longer.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _machine() -> Any:
    """A new one, since an engine takes its machine over."""
    triple, name, features = _processor()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=2, jit=True)


@cache
def _processor() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


@cache
def _signature(arguments: int) -> Callable[[int], Callable[..., None]]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)
