from strop.backends.reference import ReferenceBackend as CpuBackend  # noqa: F401

__all__ = ["CpuBackend"]
