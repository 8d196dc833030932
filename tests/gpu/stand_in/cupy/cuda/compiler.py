"""Compiles a kernel's real source for the host. Only its two lines of PTX are replaced."""

import hashlib
import re
import subprocess

from filelock import FileLock
from platformdirs import user_cache_path

_CUDA_WORDS = """
#define __device__
#define __global__
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
"""
_PTX = {"cvt.f32.f16": "y = view<_Float16>(x);", "cvt.rn.f16.f32": "y = view<Half>((_Float16)x);"}
_LAUNCHER = """
template <class... Parameters> void call(void (*function)(Parameters...), const long long* arguments, int count) {
    if (count != sizeof...(Parameters)) __builtin_trap();
    struct Call { Call(void (*function)(Parameters...), Parameters... values) { function(values...); } };
    Call{function, (Parameters)*arguments++...};
}
extern "C" void launch(unsigned blocks, unsigned threads, const long long* arguments, int count) {
    blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) call(kernel, arguments, count);
}
"""
# A misaligned access is a fault on a GPU, so it is one here.
_FLAGS = "-x c++ -std=c++17 -shared -fPIC -nostdlib -ffp-contract=off -fno-exceptions -w -pipe"
_FLAGS += " -fsanitize=alignment,signed-integer-overflow -fsanitize-undefined-trap-on-error"


def compile_using_nvrtc(source, options=(), cache_in_memory=False):
    assert "--ftz=false" in options and "--fmad=false" in options, "the host does neither, so the GPU must not"
    program = _CUDA_WORDS + re.sub(r'asm\("(\S+) .*', lambda found: _PTX[found[1]], source) + _LAUNCHER
    folder = user_cache_path("mpicoll-stand-in", ensure_exists=True)
    library = folder / f"{hashlib.sha256((_FLAGS + program).encode()).hexdigest()}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            draft = library.with_suffix(".draft")
            subprocess.run(["g++", *_FLAGS.split(), "-", "-o", draft, "-lgcc"], input=program.encode(), check=True)
            draft.rename(library)
    return bytes(library), None
