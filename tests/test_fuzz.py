"""A short form of the fuzzer."""

import fuzz
from support import needs_posix

from matmill.targets import selection


@needs_posix
def test_a_few_cases_of_every_operation(target):
    fuzz.run(seed=selection.TARGETS.index(target), first=0, count=90)
