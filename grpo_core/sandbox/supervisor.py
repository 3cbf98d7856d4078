"""The first process of a sandbox: starts one program, holds it to its limits, and reports how it ended.

It runs as a script with the standard library alone. The job comes on stdin and the report leaves on stdout,
both as JSON. As process 1 it cannot be signalled from inside, and when it exits the kernel ends the rest.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import sys
import time

STRETCH = 10
"""However busy the machine, a program ends after this many times its time limit."""

_WATCH_SECONDS = 0.02
_PR_SET_DUMPABLE = 4


class Stopwatch:
    """Time on the clock, less what some processes spent queueing for a CPU: a busy machine fails no one."""

    def __init__(self, *pids: int) -> None:
        self._start = time.monotonic()
        self._queued = dict.fromkeys(pids, 0.0)

    def seconds(self) -> float:
        for pid in self._queued:
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/schedstat") as file:
                self._queued[pid] = int(file.read().split()[1]) / 1e9
        elapsed = time.monotonic() - self._start
        return max(elapsed - sum(self._queued.values()), elapsed / STRETCH)


def set_private(private: bool) -> None:
    """No other process of this user can trace a private one, or open its memory or its files."""
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, int(not private), 0, 0, 0):
        raise OSError("prctl(PR_SET_DUMPABLE) failed")


def nameless_file(content: bytes = b"") -> int:
    """A descriptor at the start of `content`. Unlike a pipe, it never blocks and has a size."""
    path = os.path.join(os.environ["TMPDIR"], os.urandom(8).hex())
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    os.fchmod(descriptor, 0o666)  # Lets another user open it again as /dev/stdin.
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return descriptor


def end_group(pid: int) -> None:
    """Kills a child and those that it started. It must not have been reaped long ago."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def _become_program(job: dict, streams: list[int]) -> None:
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    os.setsid()
    if job["user"] is not None:
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    # Written from in here, so that a link left by an earlier program leads nowhere on the host.
    for name, text in job["files"].items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "wb") as file:
            file.write(text.encode(errors="replace"))
    limits = {
        resource.RLIMIT_DATA: job["memory_bytes"],
        resource.RLIMIT_FSIZE: job["file_bytes"],
        resource.RLIMIT_NOFILE: 256,
        resource.RLIMIT_CORE: 0,
    }
    if os.getppid() == 1:  # Outside a sandbox this would count all the user's processes.
        limits[resource.RLIMIT_NPROC] = job["processes"] + (job["user"] is None)  # This one may count too.
    for kind, value in limits.items():
        with contextlib.suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(kind, (value, value))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on.
        signal.signal(number, signal.SIG_DFL)
    os.execvp(job["argv"][0], job["argv"])


def _excess(job: dict) -> str | None:
    """Which limit the sandbox as a whole is over. The kernel's own limits are for each process."""
    pids = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]
    if len(pids) > job["processes"]:
        return f"it started over {job['processes']} processes"
    held = 0
    for pid in pids:
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/statm") as file:
            held += int(file.read().split()[1]) * resource.getpagesize()
    for disk in map(os.statvfs, job["memory_folders"]):
        held += (disk.f_blocks - disk.f_bfree) * disk.f_frsize + (disk.f_files - disk.f_ffree) * 1024
    if job["disk_folder"] and _holds_over(job["disk_folder"], job["memory_bytes"]):
        return f"its files took over {job['memory_bytes']:,} bytes"
    return f"it used over {job['memory_bytes']:,} bytes of memory" if held > job["memory_bytes"] else None


def _holds_over(folder: str, limit: int) -> bool:
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with contextlib.suppress(OSError):
                limit -= max(os.lstat(os.path.join(parent, name)).st_blocks * 512, 4096)
        if limit < 0:
            return True
    return False


def _reap(pid: int) -> int | None:
    """The program's return code, once it has one. Orphans are reaped too."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == pid:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _watch(job: dict, pid: int, outputs: dict[int, bytearray]) -> dict:
    stopwatch, open_pipes, looked = Stopwatch(pid), list(outputs), time.monotonic()
    returncode, stopped = None, None
    while True:
        seconds = stopwatch.seconds()
        if returncode is None:
            returncode = _reap(pid)
        pause = 0 if returncode is not None else _WATCH_SECONDS if open_pipes else 0.001
        ready = select.select(open_pipes, [], [], pause)[0]
        for pipe in ready:
            if chunk := os.read(pipe, 1 << 16):
                outputs[pipe] += chunk
            else:
                open_pipes.remove(pipe)
        if max(map(len, outputs.values())) > job["output_bytes"]:
            stopped = f"it printed over {job['output_bytes']:,} bytes"
        elif os.getpid() == 1 and time.monotonic() - looked > _WATCH_SECONDS:
            stopped, looked = _excess(job), time.monotonic()
        late = seconds > job["seconds"]
        if stopped or late or (returncode is not None and not ready):
            timed_out = late and returncode is None
            code = -signal.SIGKILL if returncode is None or stopped else returncode
            return {"returncode": code, "timed_out": timed_out, "seconds": seconds, "stopped": stopped}


def main() -> None:
    set_private(True)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    if os.getpid() == 1:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets only the signals that it handles.
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    job = json.load(sys.stdin.buffer)
    stdin = nameless_file(job["stdin"].encode(errors="replace"))
    pipes = [os.pipe(), os.pipe()]
    for _, end in pipes:
        with contextlib.suppress(OSError):
            os.fchmod(end, 0o666)  # For /dev/stdout and /dev/stderr.
    if (pid := os.fork()) == 0:
        try:
            _become_program(job, [stdin, *(end for _, end in pipes)])
        except Exception as error:
            os.write(2, f"{job['argv'][0]} could not start: {error}\n".encode(errors="replace"))
        finally:
            os._exit(127)
    for _, end in pipes:
        os.close(end)
    outputs = {start: bytearray() for start, _ in pipes}
    try:
        report = _watch(job, pid, outputs)
    finally:
        end_group(pid)
    stdout, stderr = (text[: job["output_bytes"]].decode(errors="replace") for text in outputs.values())
    if stopped := report.pop("stopped"):
        stderr += f"\nThe program was stopped: {stopped}."
    json.dump({**report, "stdout": stdout, "stderr": stderr}, sys.stdout)


if __name__ == "__main__":
    main()
