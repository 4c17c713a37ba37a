"""Backends by name."""

from strop.compiler.backend import Backend, Precision
from strop.errors import StropError


def create_backend(name: str, threads: int, precision: Precision = "auto") -> Backend:
    """Each is imported when first asked for, because `cpu` brings LLVM."""
    if name == "cpu":
        from strop.backends.cpu import CpuBackend

        return CpuBackend(threads, precision)
    if name == "reference":
        from strop.backends.reference import ReferenceBackend

        return ReferenceBackend(threads, precision)
    raise StropError(f"There is no backend called {name!r}.", remedy="Choose 'cpu' or 'reference'.")
