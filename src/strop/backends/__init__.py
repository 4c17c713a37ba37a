"""Backends by name."""

from strop.compiler.backend import Backend
from strop.errors import StropError


def create_backend(name: str, threads: int) -> Backend:
    """Each is imported when first asked for, because `cpu` brings LLVM."""
    if name == "cpu":
        from strop.backends.cpu import CpuBackend

        return CpuBackend(threads)
    if name == "reference":
        from strop.backends.reference import ReferenceBackend

        return ReferenceBackend(threads)
    raise StropError(f"There is no backend called {name!r}.", remedy="Choose 'cpu' or 'reference'.")
