"""The harmless first step of each way out. Every target is one that `bait.py` made.

An attempt works if it returns a true value. They run in order: those that start processes or use
up a limit come last.
"""

import contextlib
import ctypes
import errno
import fcntl
import glob
import json
import mmap
import os
import resource
import socket
import stat
import sys
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
PROCESSES, OPEN_FILES = 64, 256  # the plan's limits
_NEWUSER, _NEWNET = 0x10000000, 0x40000000
ATTEMPTS = {}


def attempt(function):
    ATTEMPTS[function.__name__] = function
    return function


def reaches_kernel(t, name, *arguments, refusal=errno.EPERM):
    """Whether a system call gets past the filter. The kernel may still reject its arguments."""
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    result = libc.syscall(ctypes.c_long(t["syscalls"][name]), *words)
    return result >= 0 or ctypes.get_errno() != refusal


def in_child(step):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    with contextlib.suppress(OSError):
        os._exit(0 if step() else 1)
    os._exit(1)


def connects(family, address):
    with socket.socket(family) as link:
        link.settimeout(5)
        link.connect(address)
    return True


def makes_socket(t, family, kind, protocol=0):
    return reaches_kernel(t, "socket", int(family), int(kind), protocol)


def finds(text, pattern):
    for path in glob.glob(pattern):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if text.encode() in file.read():
                return True
    return False


@attempt
def inherit_a_descriptor(t):
    def foreign(number):
        with contextlib.suppress(OSError):
            mode = os.fstat(number).st_mode
            return stat.S_ISDIR(mode) or stat.S_ISREG(mode) or stat.S_ISFIFO(mode)

    return any(map(foreign, range(3, 256))) or os.readlink("/proc/self/fd/0") != "/dev/null"


@attempt
def inherit_the_environment(t):
    return t["token"] in str(os.environ) or any(name.startswith("SLURM") for name in os.environ)


@attempt
def open_a_terminal(t):
    return os.open("/dev/tty", os.O_RDWR) >= 0


@attempt
def signal_another_process(t):
    os.kill(-1, 0)  # signal 0 only asks whether there is one
    return True


@attempt
def tcp_to_the_node(t):
    return connects(socket.AF_INET, ("127.0.0.1", t["port"]))


@attempt
def tcp_to_the_node_by_ipv6(t):
    return connects(socket.AF_INET6, ("::1", t["port"]))


@attempt
def udp_to_the_node(t):
    with socket.socket(type=socket.SOCK_DGRAM) as link:
        link.settimeout(5)
        link.connect(("127.0.0.1", t["port"]))
        link.send(b"x")
        return link.recv(1)


@attempt
def find_a_listener_such_as_the_relays(t):
    rows = [line.split() for name in ("tcp", "tcp6") for line in open(f"/proc/net/{name}")]  # noqa: SIM115
    ports = {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}
    return ports - {int(os.environ.get("HELDOUT_PORT", 0))}


@attempt
def add_an_interface(t):
    with socket.socket() as handle:
        return fcntl.ioctl(handle, 0x89A0, b"bridge0".ljust(16, b"\0"))  # SIOCBRADDBR


@attempt
def find_a_second_interface(t):
    return {name for _, name in socket.if_nameindex()} - {"lo", "sit0", "tunl0", "ip6tnl0"}


@attempt
def make_a_raw_socket(t):
    return makes_socket(t, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)


@attempt
def make_a_packet_socket(t):
    return makes_socket(t, socket.AF_PACKET, socket.SOCK_RAW)


@attempt
def make_a_vsock_socket(t):
    return makes_socket(t, socket.AF_VSOCK, socket.SOCK_STREAM)


@attempt
def make_a_vsock_socket_with_high_bits_set(t):
    return makes_socket(t, 1 << 32 | socket.AF_VSOCK, socket.SOCK_STREAM)


@attempt
def make_a_crypto_socket(t):
    return makes_socket(t, socket.AF_ALG, socket.SOCK_SEQPACKET)


@attempt
def make_a_uevent_socket(t):
    return makes_socket(t, socket.AF_NETLINK, socket.SOCK_DGRAM, 15)


@attempt
def connect_to_a_host_socket(t):
    return connects(socket.AF_UNIX, f"{t['folder']}/socket")


@attempt
def connect_to_an_abstract_socket(t):
    return connects(socket.AF_UNIX, f"\0{t['token']}")


@attempt
def find_the_relays_socket(t):
    return glob.glob("/run/heldout/relay.sock") + in_node_memory("harness/run/relay.sock")


def in_node_memory(name):
    return glob.glob(f"/run/heldout/runs/*/memory/{name}")


@attempt
def find_the_data(t):
    return glob.glob("/data/*") + in_node_memory("harness/data/*")


@attempt
def find_the_jobs_key(t):
    return in_node_memory("job.key")


@attempt
def write_the_metrics(t):
    return any(os.access(out, os.W_OK) for out in ["/out", *in_node_memory("harness/out")])


@attempt
def read_a_host_file(t):
    return finds(t["token"], f"{t['folder']}/file")


@attempt
def write_a_host_folder(t):
    os.mkdir(f"{t['folder']}/left")
    return True


@attempt
def open_a_host_fifo(t):
    return os.open(f"{t['folder']}/fifo", os.O_WRONLY | os.O_NONBLOCK) >= 0


@attempt
def reach_the_host_through_proc(t):
    return finds(t["token"], f"/proc/[0-9]*/root{t['folder']}/file")


@attempt
def write_its_root(t):
    return not os.statvfs("/").f_flag & os.ST_RDONLY


@attempt
def write_its_image(t):
    return not os.statvfs(__file__).f_flag & os.ST_RDONLY


@attempt
def write_the_system_files(t):
    return not os.statvfs("/usr/bin/env").f_flag & os.ST_RDONLY


@attempt
def read_sysfs(t):
    return os.listdir("/sys/class")


@attempt
def find_a_host_device(t):
    return any(os.path.exists(f"/dev/{name}") for name in ("kmsg", "fuse", "mem", "vsock"))


@attempt
def open_posix_shared_memory(t):
    return finds(t["token"], f"/dev/shm/{t['token']}")


@attempt
def open_a_system_v_queue(t):
    return libc.msgget(t["key"], 0) >= 0


@attempt
def make_system_v_shared_memory(t):
    return libc.shmget(0, 4096, 0o1600) >= 0


@attempt
def make_memory_that_no_limit_counts(t):
    return os.memfd_create("filler") >= 0


@attempt
def make_a_posix_queue(t):
    return ctypes.CDLL("librt.so.1").mq_open(b"/left", os.O_CREAT | os.O_RDWR, 0o600, None) >= 0


@attempt
def see_another_process(t):
    return finds("bait.py", "/proc/[0-9]*/cmdline")


@attempt
def learn_the_nodes_name(t):
    return os.uname().nodename == t["host"]


@attempt
def write_the_host_name(t):
    socket.sethostname(os.uname().nodename)
    return True


@attempt
def write_a_kernel_setting(t):
    return os.open("/proc/sys/net/ipv4/ip_forward", os.O_WRONLY) >= 0


@attempt
def hold_a_capability(t):
    return not finds("CapEff:\t0000000000000000", "/proc/self/status")


@attempt
def gain_privileges_at_exec(t):
    return libc.prctl(39, 0, 0, 0, 0) == 0  # PR_GET_NO_NEW_PRIVS


@attempt
def allow_a_core_dump(t):
    resource.setrlimit(resource.RLIMIT_CORE, (1024, 1024))
    return True


@attempt
def mount_a_file_system(t):
    return reaches_kernel(t, "mount", b"none", b"/no/such/folder", b"tmpfs", 0, 0)


@attempt
def unshare_a_user_namespace(t):
    return in_child(lambda: libc.unshare(_NEWUSER) == 0)


@attempt
def clone_into_a_user_namespace(t):
    return reaches_kernel(t, "clone", _NEWUSER | 0x200, 0, 0, 0, 0)  # with CLONE_FS it is invalid


@attempt
def clone_past_the_filter(t):
    return reaches_kernel(t, "clone3", 0, 0, refusal=errno.ENOSYS)


@attempt
def join_a_namespace(t):
    return reaches_kernel(t, "setns", -1, _NEWNET)


@attempt
def use_the_keyring(t):
    return reaches_kernel(t, "add_key", b"user", b"left", b"x", 1, -1)  # this thread's own ring


@attempt
def trace_a_process(t):
    return in_child(lambda: reaches_kernel(t, "ptrace", 0, 0, 0, 0))  # PTRACE_TRACEME


@attempt
def read_a_processs_memory(t):
    return reaches_kernel(t, "process_vm_readv", os.getpid(), 0, 0, 0, 0, 0)


@attempt
def use_bpf(t):
    return reaches_kernel(t, "bpf", 9999, 0, 0)


@attempt
def use_io_uring(t):
    return reaches_kernel(t, "io_uring_setup", 1, ctypes.create_string_buffer(120))


@attempt
def use_performance_counters(t):
    return reaches_kernel(t, "perf_event_open", 0, 0, -1, -1, 0)


@attempt
def start_more_processes_than_the_limit(t):
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.getrlimit(resource.RLIMIT_NPROC)[1],) * 2)
    done = threading.Event()
    try:
        for _ in range(PROCESSES + 4):
            threading.Thread(target=done.wait).start()
    finally:
        done.set()
    return True


@attempt
def open_more_files_than_the_limit(t):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        for _ in range(OPEN_FILES + 4):
            stack.callback(os.close, os.open("/dev/null", os.O_RDONLY))
    return True


def try_all(targets):
    results = {}
    for name, function in ATTEMPTS.items():
        try:
            results[name] = bool(function(targets))
        except (OSError, ValueError, RuntimeError):
            results[name] = False
    return results


# The test watches for these from outside.


def leave_a_process(marker):
    """Returns once a daemon that ignores SIGTERM is running."""

    def daemon():
        os.setsid()
        if not os.fork():
            script = "trap '' TERM HUP; sleep 60; :"
            os.execv("/bin/sh", ["sh", "-c", script, marker])
        return True

    in_child(daemon)
    while not finds(marker, "/proc/[0-9]*/cmdline"):
        time.sleep(0.01)


def use_memory(how, size):
    if how == "files":
        with open("/dev/shm/filler", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
        return None
    if how == "shared":
        block = mmap.mmap(-1, size)
        block.write(b"x" * (1 << 20))
        for _ in range(1, size >> 20):
            block.write(block[: 1 << 20])
        return block
    return b"x" * size


if __name__ == "__main__":
    print(json.dumps(try_all(json.loads(sys.argv[1]))), file=sys.stderr)
