"""`Program`: a whole model, which is called, saved and loaded."""

import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from matmill.cpu.runtime.memory import aligned_bytes
from matmill.formats.elements import Array
from matmill.program import chain_files, files
from matmill.program.chain import Chain, Link, Seeds
from matmill.program.files import Contents
from matmill.program.interface import Interface, Port, filled, shape_text
from matmill.program.stage import Stage
from matmill.weights.files.atomic import replacing
from matmill.weights.mapped import file_of, map_file


class Program:
    """A model's graph, with sizes that may vary, and its weights. It needs only matmill to run.

    `matmill.export`, `matmill.torch.export`, `matmill.onnx.load` and `Program.load` make one.
    """

    __module__ = "matmill"

    def __init__(self, interface: Interface, chain: Chain) -> None:
        if type(chain) is not Chain:
            raise TypeError("a Program is made by Program.load, or by one of the export functions")
        self._interface, self._chain, self._calls = interface, chain, itertools.count()
        self._file: Any = None
        first = chain.links[0]
        is_all = chain.links == (_only_link(first.stage),) and first.stage.interface == interface
        #: The stage that is all there is to it, if any.
        self._stage: Stage | None = first.stage if is_all else None

    @classmethod
    def _of(cls, contents: Contents) -> Self:
        return cls(contents.interface, Chain([_only_link(Stage(contents))]))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Map a file that `save` wrote. It is checked, and no code is taken from it."""
        program = cls.__new__(cls)
        program._open(Path(path), map_file(Path(path)))
        return program

    def _open(self, path: Path, memory: Array) -> None:
        tensors, version = files.opened(path, memory, (files.VERSION, files.CHAIN_VERSION))
        with files.blamed(path):
            if version == files.VERSION:
                stage = Stage(files.read(tensors))
                interface, chain = stage.interface, Chain([_only_link(stage)])
            else:
                chain, header = chain_files.read(tensors)
                _check_ends(chain, interface := files.interface_of(header))
            for link in chain.links:
                link.stage.check()
            Program.__init__(self, interface, chain)
        self._file = file_of(memory)

    def save(self, path: str | os.PathLike[str]) -> None:
        """If saving fails, an earlier file at `path` stays whole."""
        with replacing(Path(path)) as file:
            self._write(file)

    def _write(self, file: BinaryIO) -> None:
        self._check_file()
        if self._stage:
            files.write(file, self._stage.contents)
        else:
            chain_files.write(file, self._chain, files.interface_as_json(self._interface))

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(map(self._interface.port, self._interface.inputs))

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._interface.outputs

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """New arrays, nested as the source's results were."""
        given: Sequence[Any] = arrays
        if named or len(arrays) != len(self._interface.inputs):
            given = self._interface.in_order(arrays, named)
        if self._file:
            self._file.check()
        if not self._stage or (made := self._stage.run(given)) is None:
            given, seeds = self._interface.as_arrays(given), Seeds(next(self._calls))
            if (made := self._chain.run(given, seeds)) is None:
                raise self._unsuited(given, seeds)
        return filled(self._interface.nesting, made)

    def prepare(self, /, **bounds: int) -> None:
        """Compile now, for this CPU and number of threads, all that sizes up to these can need.

        A size that was exported with a `max` needs no bound here.
        """
        self._prepare(bounds, in_logs=False)

    def _prepare(self, bounds: dict[str, int], in_logs: bool) -> int:
        return self._chain.prepare(bounds, in_logs)

    def _unsuited(self, given: Sequence[Array], seeds: Seeds) -> ValueError:
        self._interface.sizes_of([x.shape for x in given])  # It names an input that does not fit.
        pairs = zip(self.inputs, given, strict=True)
        shapes = " and ".join(f"{port.name} of shape {x.shape}" for port, x in pairs)
        reason = self._chain.refusal(given, seeds)
        reason = reason or "its source refuses these sizes, or takes another path at them"
        return ValueError(f"the program cannot take {shapes}: {reason}")

    def _reports(self, /, *arrays: Any, **named: Any) -> list[Any]:
        """For `explain`."""
        given = self._interface.as_arrays(self._interface.in_order(arrays, named))
        self._check_file()
        if (reports := self._chain.reports(given, seeds := Seeds(0))) is None:
            raise self._unsuited(given, seeds)
        return reports

    def _weights(self) -> list[Any]:
        return list(chain_files.weights_of(self._chain).values())

    def _check_file(self) -> None:
        if self._file:
            self._file.check()

    def __getstate__(self) -> bytes:
        self._write(image := io.BytesIO())
        return image.getvalue()

    def __setstate__(self, image: bytes) -> None:
        memory = aligned_bytes(len(image))
        memory[:] = np.frombuffer(image, np.uint8)
        self._open(Path("a pickle"), memory)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __sizeof__(self) -> int:
        """Dask plans its transfers by it."""
        return sum(x.nbytes for x in self._weights())

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{x.name}: {x.dtype}{shape_text(x.shape)}" for x in ports)
            for ports in (self.inputs, self.outputs)
        )
        return f"<Program {inputs} -> {outputs}>"


def _only_link(stage: Stage) -> Link:
    return Link(None, tuple(range(len(stage.interface.inputs))), (), True, stage)


def _check_ends(chain: Chain, interface: Interface) -> None:
    chain_files.check_slots(chain, len(interface.inputs))
    counts = {len(x.stage.interface.outputs) for x in chain.links if x.is_last}
    if counts - {len(interface.outputs)}:  # Their ranks may differ, as after a `Squeeze`.
        raise ValueError("its outputs are not those that it declares")
