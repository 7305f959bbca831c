"""Exits with status 1 unless the installed ioattn shares one OpenMP runtime with PyTorch."""

import re
import sys
from pathlib import Path

# It comes before any import of PyTorch, which is the order that could load a second runtime.
import ioattn

if __name__ == "__main__":
    maps = Path("/proc/self/maps").read_text()
    runtimes = sorted(set(re.findall(r"/.*/lib[gi]?omp[^/\n]*", maps)))
    print(f"{ioattn.__file__} uses {' and '.join(runtimes)}")
    sys.exit(len(runtimes) != 1)
