"""The bubblewrap command line: what a program can see, and who it runs as."""

import functools
import os
import sys
from pathlib import Path

HOME = "/sandbox"
SCRATCH = ("/tmp", "/dev/shm")
NOBODY = 65534
PACKAGE = Path(__file__).resolve().parent

# Not the whole of /usr or of Python's prefix, which hold /usr/src/app and pip.conf.
_SYSTEM = ("/etc/alternatives", "/etc/ld.so.cache", "/usr/libexec", "/usr/include", "/usr/share")
_UNDER_A_PREFIX = ("bin", "sbin", "lib", "lib32", "lib64", "pyvenv.cfg")


def options(workdir: Path | None, as_nobody: bool) -> list[str]:
    """New namespaces of every kind, the system's programs read-only, and empty folders to write in."""
    words = ["--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--as-pid-1"]
    words += ["--hostname", "sandbox", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    if as_nobody:
        # The supervisor's, to enter the folder and to change user. The program has none.
        words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_DAC_READ_SEARCH"]
    for folder in memory_folders(workdir):
        words += ["--perms", "1777", "--tmpfs", folder]
    if workdir:
        words += ["--bind", str(workdir), HOME]
    return [*words, *_read_only(), "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", HOME]


def memory_folders(workdir: Path | None) -> list[str]:
    return [*SCRATCH] if workdir else [*SCRATCH, HOME]


@functools.cache
def can_become_nobody() -> bool:
    """Root's programs run as nobody, since the kernel would not limit their number otherwise."""
    return os.geteuid() == 0 and all(
        any(first <= NOBODY < first + count for first, count in _id_ranges(kind)) for kind in ("uid", "gid")
    )


def share_users(pid: int) -> None:
    """Gives a new user namespace all our ids. bubblewrap itself would map only the caller's."""
    for kind in ("uid", "gid"):
        lines = [f"{first} {first} {count}\n" for first, count in _id_ranges(kind)]
        Path(f"/proc/{pid}/{kind}_map").write_text("".join(lines))


def _id_ranges(kind: str) -> list[tuple[int, int]]:
    rows = map(str.split, Path(f"/proc/self/{kind}_map").read_text().splitlines())
    return [(int(first), int(count)) for first, _, count in rows]


@functools.cache
def _read_only() -> list[str]:
    prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
    python = Path(sys.executable)
    while python.is_symlink():  # A virtual environment may reach its Python through several links.
        python = Path(os.path.normpath(python.parent / python.readlink()))
        prefixes.add(str(python.parent.parent))
    paths = {*_SYSTEM, *(os.path.join(top, name) for top in prefixes for name in _UNDER_A_PREFIX)}
    words = []
    for path in filter(os.path.exists, [*sorted(paths), str(PACKAGE)]):
        # Left to itself, bubblewrap makes the parent folders closed to other users.
        words += ["--dir", os.path.dirname(path), "--ro-bind", path, path]
    if (recipes := PACKAGE.parent.parent / "grpo_recipes").is_dir():  # Their data holds expected outputs.
        words += ["--tmpfs", str(recipes), "--remount-ro", str(recipes)]
    return words
