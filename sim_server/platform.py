"""Everything in the server that differs between Linux, macOS and Windows.

On Linux, workers are forked, each under a supervisor process. Elsewhere each is a new Python.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import itertools
import os
import signal
import socket
import sys
import tempfile
from typing import IO, Callable, Sequence

import psutil
from filelock import FileLock, Timeout

if sys.platform != "win32":
    import fcntl
    import resource

CAN_FORK = sys.platform == "linux"
# Otherwise a socket is handed over as the bytes from `share_socket`.
PASSES_DESCRIPTORS = sys.platform != "win32"

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_MOST_DESCRIPTORS = 64
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

# ---- Descriptors


def send_descriptors(connection: socket.socket, data: bytes | memoryview, descriptors: Sequence[int]) -> int:
    """Sends bytes on a Unix socket, along with open files."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
    return connection.sendmsg([data], rights, getattr(socket, "MSG_NOSIGNAL", 0))


def receive_descriptors(connection: socket.socket, size: int) -> tuple[bytes, list[int]]:
    """Reads from a Unix socket, and gives any open files that came along."""
    if not PASSES_DESCRIPTORS:
        return connection.recv(size), []
    descriptors = array.array("i")
    data, extras, _, _ = connection.recvmsg(size, socket.CMSG_SPACE(_MOST_DESCRIPTORS * descriptors.itemsize))
    for _, _, packed in extras:
        descriptors.frombytes(packed)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return data, list(descriptors)


def share_socket(connection: socket.socket, pid: int) -> bytes:
    """What that process needs to open the socket, which elsewhere than on Windows it must also have been passed."""
    if sys.platform == "win32":
        return connection.share(pid)
    return str(connection.fileno()).encode()


def open_shared_socket(shared: bytes) -> socket.socket:
    """The other half of `share_socket`."""
    if sys.platform == "win32":
        return socket.fromshare(shared)
    os.set_inheritable(int(shared), False)
    return socket.socket(fileno=int(shared))


def new_shared_file() -> IO[bytes]:
    """An empty file for two processes to map. A forked worker is passed it, and a new Python opens it by name."""
    if not CAN_FORK:
        return tempfile.NamedTemporaryFile(prefix="remote-sim-status-")
    if hasattr(os, "memfd_create"):  # Some builds of Python lack it, conda's among them.
        return open(os.memfd_create("remote-sim-status"), "r+b")
    return tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


def open_shared_file(name: str) -> int:
    """The descriptor of a file from `new_shared_file`."""
    return os.open(name, os.O_RDWR | getattr(os, "O_TEMPORARY", 0))


def open_files_limit() -> int:
    """How many descriptors this process may hold."""
    return sys.maxsize if sys.platform == "win32" else resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def set_open_files_limit(wanted: int) -> None:
    """Sets that limit, as far as the system allows."""
    if sys.platform != "win32":
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def spare_descriptors() -> int:
    """How many more this process may open."""
    if sys.platform == "win32":
        return sys.maxsize
    try:
        return open_files_limit() - psutil.Process().num_fds()
    except OSError:  # Counting them takes one.
        return 0


def listen_on_unix(address: str, backlog: int) -> socket.socket | None:
    """A listener on an abstract Unix socket, where there are such."""
    if sys.platform != "linux":
        return None
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(backlog)
    return listener


# ---- Locks that end with their process


def claim_number() -> tuple[int, Callable[[], None]]:
    """The lowest number that no other worker has, and a function that gives it back.

    An abstract socket is seen wherever ports are shared, whatever the user or the temp folder.
    """
    if sys.platform == "linux":
        holder = socket.socket(socket.AF_UNIX)
        for number in range(1 << 20):
            with contextlib.suppress(OSError):
                holder.bind(f"\0remote-sim-instance-{number}")
                return number, holder.close
        raise OSError("no instance number is free")
    folder = os.path.expanduser("~/.remote-sim/numbers")
    os.makedirs(folder, 0o700, exist_ok=True)
    for number in itertools.count():
        lock = FileLock(os.path.join(folder, str(number)), thread_local=False)
        with contextlib.suppress(Timeout):
            lock.acquire(blocking=False)
            break
    return number, lock.release


def lock_folder(path: str) -> Callable[[], None] | None:
    """Marks a folder as in use, and gives a function that ends that. None if it is in use, or cannot be marked."""
    if sys.platform == "win32":
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_uid == os.geteuid():
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lambda: os.close(descriptor)
    os.close(descriptor)
    return None


# ---- Processes


def adopt_orphans() -> None:
    """Keeps whatever this process's descendants start in its family, even a daemon."""
    if _prctl:
        _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent() -> None:
    """Has this process killed if its parent ends."""
    if _prctl:
        _prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)


def yield_to_others() -> None:
    """Makes this process the first that a lack of memory ends, and keeps it from interrupting its client."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def leave_terminal() -> None:
    """Makes this process lead a group of its own, which Ctrl-C does not reach."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)


def signal_group(pid: int, *, kill: bool) -> None:
    """Asks a process and its group to end, or ends them."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL if kill else signal.SIGTERM)


def after_fork_in_child(function: Callable[[], None]) -> None:
    """Has every forked child call that function."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def interrupt_main_thread(thread_id: int) -> None:
    """Runs the SIGTERM handler on the main thread, even while that waits."""
    if sys.platform == "win32":
        os._exit(0)
    signal.pthread_kill(thread_id, signal.SIGTERM)


def reap_orphans() -> None:
    """As a container's first process, the server inherits whatever has lost its parent."""
    if sys.platform != "win32" and os.getpid() == 1:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def socket_wakeups(pid: int, own_sockets: int) -> int:
    """How often a process's threads that wait for input have woken, if it has over `own_sockets` sockets.

    Linux counts no bytes for `recv`, but each one that had to wait shows here. Threads that sleep are left out.
    """
    if sys.platform != "linux":
        return 0
    sockets = 0
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            sockets += os.readlink(f"/proc/{pid}/fd/{name}").startswith("socket:")
    wakeups = 0
    for thread in os.listdir(f"/proc/{pid}/task") if sockets > own_sockets else ():
        with open(f"/proc/{pid}/task/{thread}/wchan") as file:
            waits_in = file.read()
        if "nanosleep" not in waits_in and "futex" not in waits_in:
            wakeups += psutil.Process(int(thread)).num_ctx_switches().voluntary
    return wakeups
