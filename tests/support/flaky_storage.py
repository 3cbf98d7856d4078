"""A file system that fails when it is told to."""

from fsspec.implementations.memory import MemoryFileSystem


class Flaky(MemoryFileSystem):
    protocol, failures = "flaky", 0

    def info(self, path, **options):
        if Flaky.failures:
            Flaky.failures -= 1
            raise TimeoutError("timed out")
        return super().info(path, **options)
