"""Opens damaged GGUF and safetensors files, under a cap on memory and time. For Linux.

    python tests/fuzz_files.py [--cases 100000] [--seed 0] [--first 0]

Each must raise ValueError, or give tensors and metadata that can be read.
"""

import argparse
import contextlib
import resource
import signal
import tempfile
from pathlib import Path

import gguf
import numpy as np
from memory import ggml_blocks, write_gguf

import matmill as mm

Type = gguf.GGMLQuantizationType
#: For one file. The time is the CPU's, and includes compiling a kernel.
SECONDS, BYTES = 5, 256 << 20
_HEADER_BYTES = 900
_EDGES = [0, 1, 2, 8, 9, 255, 1 << 15, 1 << 20, (1 << 31) - 1, 1 << 32, 1 << 47, (1 << 64) - 1]


def samples(folder):
    rng = np.random.default_rng(0)
    tensors = {
        "blocks": (ggml_blocks(rng, "q3_k", 256, 2), Type.Q3_K),
        "other": (ggml_blocks(rng, "tq1_0", 256, 2), Type.TQ1_0),
        "stack": (np.ones((2, 3, 32), "f2"), None),
        "zeros": (np.zeros(1 << 16, "i1"), None),
    }
    metadata = {"tokens": list("abcdefgh"), "scores": [0.5] * 4, "nested": [["a"], ["b", "c"]]}
    write_gguf(folder / "a", tensors, metadata | {"general.alignment": 32, "split.count": 0})
    plain = {"w": mm.pack(np.ones((32, 3)), "q8_0"), "x": np.ones((2, 3), "bfloat16")}
    mm.save(folder / "b", plain, {"note": "text"})
    return [(folder / name).read_bytes() for name in "aab"]


def damaged(rng, whole):
    content = bytearray(whole)
    for _ in range(rng.choice([1, 1, 2, 5])):
        place = rng.integers(min(_HEADER_BYTES, len(content)))
        match rng.integers(5):
            case 0:
                content[place] ^= 1 << rng.integers(8)
            case 1:
                content[place] = rng.choice(list(b'\0\1\x08\x09019-.e"[]{},'))
            case 2:
                content[place : place + 8] = _EDGES[rng.integers(len(_EDGES))].to_bytes(8, "little")
            case 3:
                content[place:place] = content[rng.integers(place + 1) :][: rng.integers(40)]
            case 4 if rng.random() < 0.3:
                del content[place + 1 :]
    return content


def read(path):
    """Whether it opens."""
    try:
        tensors = mm.load(path)
    except ValueError:
        return False
    assert isinstance(tensors.metadata, dict)
    for name in tensors:
        with contextlib.suppress(ValueError):
            tensor = tensors[name]
            assert tensor.nbytes < 64 * path.stat().st_size
    return True


def cap_memory(room=BYTES):
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + room, held + room))


def too_slow(*_):
    raise TimeoutError(f"a file took more than {SECONDS} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("--cases", 100_000), ("--seed", 0), ("--first", 0)):
        parser.add_argument(name, type=int, default=default)
    given, opened = parser.parse_args(), 0
    mm.set_num_threads(1)
    signal.signal(signal.SIGPROF, too_slow)
    with tempfile.TemporaryDirectory() as folder:
        wholes, path = samples(Path(folder)), Path(folder, "damaged")
        assert read(Path(folder, "a"))
        cap_memory()
        for number in range(given.first, given.first + given.cases):
            path.unlink(missing_ok=True)
            path.write_bytes(
                damaged(np.random.default_rng([given.seed, number]), wholes[number % 3])
            )
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            try:
                opened += read(path)
            except Exception as error:
                error.add_note(f"Case {number} of seed {given.seed}")
                raise
    print(f"Of {given.cases} damaged files, {opened} opened and the others were refused")


if __name__ == "__main__":
    main()
