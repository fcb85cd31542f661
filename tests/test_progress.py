import io
import sys

import pytest

from matmill import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "patience", "in_logs", "expected"),
    [
        (Terminal, 0, False, "Packing"),
        (io.StringIO, 0, True, "Packing: 0 of 3"),
        (io.StringIO, 0, False, ""),
        (Terminal, 60, True, ""),
    ],
)
def test_only_long_work_shows(monkeypatch, stream, patience, in_logs, expected):
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setenv("TERM", "xterm")
    assert list(progress.shown("abc", "Packing", in_logs)) == ["a", "b", "c"]
    assert expected in sys.stderr.getvalue()
    assert bool(expected) == bool(sys.stderr.getvalue())
