"""The file or the bytes of a model, and the cache of what has been made of them."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from matmill.arguments import check_choice
from matmill.extras import imported
from matmill.formats.catalog import ACTIVATIONS, FORMATS
from matmill.frontends.onnx.description import Description
from matmill.lazy import lazy
from matmill.program import chain_files, converted
from matmill.program.chain import Chain
from matmill.program.files import CHAIN_VERSION
from matmill.typing import Format, Narrowing
from matmill.weights.mapped import MappedFile, external_path, file_of, map_file


class Source:
    def __init__(
        self, path_or_bytes: Any, format: Format | None, activations: Narrowing | None
    ) -> None:
        check_choice("onnx", "format", format, (None, *FORMATS))
        check_choice("onnx", "activations", activations, (None, *ACTIVATIONS))
        self._options = format, activations
        self._path: Path | None = None
        self._content: Any
        if isinstance(path_or_bytes, bytes | bytearray | memoryview):
            self._content, self._file = bytes(path_or_bytes), None
            identity: Any = hashlib.sha256(self._content).hexdigest()
        elif isinstance(path_or_bytes, str | os.PathLike):
            self._path = Path(path_or_bytes).absolute()
            self._content = map_file(self._path)
            self._file = file_of(self._content)
            identity = str(self._path), _stamp(self._file)
        else:
            raise TypeError(f"a model is a path or bytes, and no {type(path_or_bytes).__name__}")
        self._key = repr(("onnx", identity, self._options))
        #: The stamps of its external data, by their locations.
        self._external: dict[str, Any] | None = None

    @lazy
    def model(self) -> Any:
        """With a warm cache, neither `onnx` nor the translator is imported."""
        if self._file:
            self._file.check()
        model = imported("matmill.frontends.onnx.model", "onnx").Model(
            self._content, self._path, *self._options
        )
        stamps = {location: _stamp(file) for location, file in model.external.items()}
        if self._external not in (None, stamps):
            raise ValueError(f"the external data of {self._path} has changed, so open it again")
        self._external, self._content, self._file = stamps, None, None
        return model

    def cached(self, kind: str) -> tuple[Chain, Description, Any] | None:
        """What `keep` was given, unless a file has changed since."""
        if not (found := converted.read(self._key + kind, CHAIN_VERSION, chain_files.read)):
            return None
        chain, (description, external, more) = found
        with suppress(OSError, ValueError):
            paths = {x: external_path(self._path or Path(), x) for x in external}
            if external == {x: _stamp(MappedFile.open(path)) for x, path in paths.items()}:
                self._external = external
                return chain, Description.from_json(description), more
        return None

    def keep(self, kind: str, chain: Chain, description: Description, more: Any = None) -> None:
        if not description.rare and len(chain.links) <= chain_files.MOST_STAGES:
            header = description, self._external, more
            size = sum(x.nbytes for x in chain_files.weights_of(chain).values())
            converted.write(self._key + kind, size, lambda x: chain_files.write(x, chain, header))


def _stamp(file: Any) -> list[int]:
    return [*file.identity, file.changed]
