"""Seeded random programs with views, aliases and stores, against the undecorated function.

Values are small whole numbers, so that the two must agree exactly. Only a chain of complex products
may outgrow that.
"""

import os
import re

import numpy as np
import pytest
from support import assert_alike, draws, laid_out

import matmill as mm

PROGRAMS = int(os.environ.get("MATMILL_RANDOM_PROGRAMS", draws(150)))
#: a and b are any arrays, s is a scalar argument, i holds indices, and k is a small constant.
EXPRESSIONS = """
    a + b; a - b; a * s; s - a; -a; abs(a); np.maximum(a, b); np.where(a > b, a, b * 2)
    np.clip(a, -3, 5); mm.relu(a); a + a.shape[0]; a.astype('f8'); a.astype('f4'); a.copy()
    np.clip(a @ b, -9, 9); np.clip(a @ b.T, -9, 9); np.clip(a.T @ b, -9, 9) + 1; a @ b[0] * 0
    np.clip(np.einsum('ij,kj->ki', a, b), -9, 9); np.clip(np.tensordot(a, b, (0, 0)), -9, 9)
    a.T; a.mT; a[::-1]; a[1:]; a[:-1]; a[:, ::2]; a[k]; a[:, k]; a[None]; a[..., :s]; a[k, k]; a[s]
    a.reshape(-1); a.reshape(2, -1); a.reshape(b.shape); a.ravel(); a.swapaxes(0, -1); a.squeeze()
    np.broadcast_to(a, b.shape); np.split(a, 2, axis=-1)[1]; np.expand_dims(a, k); np.flip(a)
    np.concatenate([a, b]); np.concatenate((a, b * 2), -1); np.stack([a, b], k); np.pad(a, (1, 0))
    a[i]; a[:, i]; a[k, i]; np.take(a, i, -1); mm.permute(a); np.zeros_like(a)
    np.einsum('ii->i', a); np.clip(a, b, b.T); a.ravel()[::2]; np.where(a.T > 0, b, s)
"""
STORES = """
    a += b; a -= s; a *= -1; a += a.T; a[...] = b; a[k] = b[0] + 0; a[1:] = a[:-1]; a[:, k] = s
    a[::-1] = b + 1; a[i] = b[i]; a[:, i] = s; a[i] += 1; a[:s] = 0; np.add(a, b, out=b)
    np.negative(a[::-1], out=a); mm.copyto(a, b); a[...] = np.clip(a @ b, -9, 9); a += b[0]
"""
#: In the place of the forms that need an order.
COMPLEX_EXPRESSIONS = """
    a.conj(); np.conj(a); a.conj().T; a.real; a.imag; a * 1j; a.real - 1j * b.imag; a.imag + b
    a.conj().T @ a; a @ b.conj(); a.T @ a; a @ b.T; np.einsum('ij,kj->ki', a, b.conj()); a.sum(0)
    np.where(a == b, a, s * 1j); a.astype('c16'); a.real.T.copy(); a.conj()[1:]; a.T.imag[k]
"""
COMPLEX_STORES = "a.real[...] = b.imag; a.imag[k] = s; a *= 1j; np.conj(a, out=a); a[k] = 1j"
_REAL_ONLY = re.compile(r"clip|relu|maximum|>|abs|'f\d'|max\(")
IN_PYTHON = "a.sum(0); np.sort(a); np.atleast_2d(a); a.max() + b; np.asarray(a); np.diagonal(a)"


def forms(text, prefix=""):
    return [prefix + form.strip() for line in text.strip().splitlines() for form in line.split(";")]


def arguments_for(seed, n, is_complex):
    """New arrays for each call. Some of them share memory."""
    rng = np.random.default_rng([seed, n])
    dtype = "c16" if is_complex else ["f4", "f8", "i4"][seed % 3]
    units = 1j ** rng.integers(0, 2, (n, n)) if is_complex else 1
    x, y, z = (
        laid_out((rng.integers(-3, 4, (n, n)) * units).astype(dtype), layout)
        for layout in rng.choice(["C", "C", "C", "F", "gapped", "reversed"], 3)
    )
    z = [z, z, x, x.T, y[::-1]][rng.integers(5)]
    return x, y, z, int(rng.integers(1, 4)), rng.integers(-n, n, 3)


def compiled(lines, results):
    namespace = {"np": np, "mm": mm}
    body = "".join(f"    {line}\n" for line in lines)
    exec(f"def program(v0, v1, v2, s, i):\n{body}    return {', '.join(results)},", namespace)
    return namespace["program"]


def random_program(seed, pure, is_complex):
    rng = np.random.default_rng(seed)
    choices = (
        forms(EXPRESSIONS, "new = ")
        + 2 * forms(STORES)
        + (not pure) * 2 * forms(IN_PYTHON, "new = ")
    )
    if is_complex:
        choices = [form for form in choices if not _REAL_ONLY.search(form)]
        choices += 3 * (forms(COMPLEX_EXPRESSIONS, "new = ") + forms(COMPLEX_STORES))
    lines, names = [], ["v0", "v1", "v2"]
    while len(lines) < 3 + seed % 12:
        a, b = (names[-1 - min(int(rng.exponential(2.5)), len(names) - 1)] for _ in "ab")
        words = {"a": a, "b": b, "k": str(rng.integers(2)), "new": f"v{len(names)}"}
        line = re.sub(
            r"\b(a|b|k|new)\b", lambda match, words=words: words[match[0]], rng.choice(choices)
        )
        try:
            new = compiled(
                [*lines, line],
                [line.split()[0] if "new" in words and line.startswith(words["new"]) else "v0"],
            )(*arguments_for(seed, 4, is_complex))[0]
        except (ValueError, TypeError, IndexError, AttributeError, np.exceptions.ComplexWarning):
            continue
        if isinstance(new, np.ndarray) and new.ndim and new.size < 500:
            lines.append(line)
            names += [words["new"]] * line.startswith(words["new"])
    return lines, list(rng.choice(names[-4:], 2))


def outcome(function, arguments):
    try:
        return function(*arguments), arguments
    except (ValueError, IndexError) as error:
        return isinstance(error, IndexError), arguments


def layouts(results):
    arrays = results if isinstance(results, tuple) else ()
    return [np.compress(np.greater(x.shape, 1), x.strides).tolist() for x in arrays if x.size]


@pytest.mark.filterwarnings("error::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program(seed, is_complex):
    pure = seed % 4 > 0
    lines, results = random_program(seed, pure, is_complex)
    program = compiled(lines, results)
    fused = mm.fuse(program, strict=pure)
    print("\n".join(lines), results)
    for call, n in enumerate((4, 4, 2, 6, 40, 4)):
        result, expected = (
            outcome(f, arguments_for(seed + 3 * call, n, is_complex)) for f in (fused, program)
        )
        assert_alike(result, expected, tolerance=1e-12 * is_complex)
        assert layouts(result[0]) == layouts(expected[0])
