"""Cuts a folder of installed packages down to what the GPU check runs on an H100 or H200: `trim.py FOLDER`.

Most of vLLM is kernels, which are compressed already. Those for other GPUs and other models are overwritten with
zeros, which keeps every offset in a library valid. CUDA reads a kernel only when it is first launched.
"""

import re
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import zstandard

UNUSED = (
    "bin",
    "mistral_common/data",
    "pycountry/locales",
    "vllm/_deepselect_C*",
    "vllm/_flash*.so",
    "vllm/_moe_C*",
    "vllm/entrypoints/serve/instrumentator/static",
    "vllm/third_party/**/include",
    "vllm/third_party/deep_gemm",
    "vllm/vllm-rs",
    "vllm/vllm_flash_attn/_vllm_fa2_C*",
    "zstandard/_cffi*",
)
# For each library, what marks a module of kernels that a dense model in bf16 never launches.
UNUSED_KERNELS = {
    "vllm/_C_stable_libtorch.abi3.so": rb"\.text\._ZN?\w{0,60}(?i:marlin|machete|cutlass|router_gemm|minimax|inkling)",
    "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so": rb"flash_fwd_hdim(?!(64|128)_bf16)|_softcap_",
}
_FATBIN, _CUBIN, _HOPPER = 0xBA55ED50, 2, 90


def modules(library: Path, data: bytearray) -> Iterator[tuple[bool, slice]]:
    """Yield whether each compiled module in a library is machine code for Hopper, and where it lies."""
    sections = subprocess.check_output(["readelf", "--sections", "--wide", library], text=True)
    at, size = (int(it, 16) for it in re.search(r" \.nv_fatbin +\w+ +\w+ (\w+) (\w+)", sections).groups())
    end = at + size
    while at < end:
        magic, _, header_size, size = struct.unpack_from("<IHHQ", data, at)
        if magic != _FATBIN:
            sys.exit(f"{library} keeps its kernels in a form that this script does not know")
        entry, at = at + header_size, at + header_size + size
        while entry < at:
            kind, _, header_size, size, _, architecture = struct.unpack_from("<HHIQ12sI", data, entry)
            entry += header_size + size
            yield (kind, architecture) == (_CUBIN, _HOPPER), slice(entry - size, entry)
        at += -at % 8


def zero_unused_kernels(library: Path, unused: bytes) -> None:
    subprocess.run(["strip", "--strip-unneeded", library], check=True)
    data, kept = bytearray(library.read_bytes()), 0
    for is_for_hopper, place in modules(library, data):
        if is_for_hopper and not re.search(
            unused, zstandard.ZstdDecompressor().decompressobj().decompress(data[place])
        ):
            kept += 1
        else:
            data[place] = bytes(place.stop - place.start)
    if not kept:
        sys.exit(f"{library} has none of the kernels that the check needs")
    library.write_bytes(data)


def main(site: Path) -> None:
    for path in [path for pattern in UNUSED for path in site.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for name, unused in UNUSED_KERNELS.items():
        zero_unused_kernels(site / name, unused)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
