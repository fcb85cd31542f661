"""`matmill info`."""

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

import matmill
from matmill.jit import disk_cache
from matmill.targets import host, selection


def show(console: Console) -> None:
    caches, kernels = host.caches(), disk_cache.files()
    llvm_version = ".".join(map(str, llvm.llvm_version_info))
    cached = f"{len(kernels)} kernels, {decimal(sum(path.stat().st_size for path in kernels))}"
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("matmill", matmill.__version__)
    table.add_row(
        "built on", f"NumPy {np.__version__}, llvmlite {llvmlite.__version__}, LLVM {llvm_version}"
    )
    table.add_row("CPU", host.name())
    table.add_row("caches", f"L1 {caches.l1 >> 10} KiB, L2 {caches.l2 >> 10} KiB")
    table.add_row("target", selection.current().name)
    table.add_row("can run", ", ".join(target.name for target in selection.runnable()))
    table.add_row("threads", str(matmill.get_num_threads()))
    table.add_row("kernel cache", f"{disk_cache.directory()} ({cached})")
    console.print(table)
