"""The harmless first step of each way out. Every target is one that `bait.py` made.

An attempt works if it returns a true value. Each names how its barrier stops it: an errno, a
signal, or NOTHING for a look that met no error and found nothing. They run in order: those that
start processes or use up a limit come last.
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
import signal
import socket
import stat
import sys
import time

libc = ctypes.CDLL(None, use_errno=True)
PROCESSES, OPEN_FILES = 64, 256  # the plan's limits
_NEWUSER, _NEWNET = 0x10000000, 0x40000000
WORKS, NOTHING = "works", "nothing"
ATTEMPTS = {}


def attempt(*refusals):
    def add(function):
        function.refusals = refusals
        ATTEMPTS[function.__name__] = function
        return function

    return add


class KilledError(Exception):
    """Holds the name of the signal."""


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def succeeds(t, name, *arguments):
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    checked(libc.syscall(ctypes.c_long(t["syscalls"][name]), *words))
    return True


def reaches_kernel(t, name, *arguments, refusal=errno.EPERM):
    """Raises if the filter refuses a system call. The kernel may still reject its arguments."""
    try:
        succeeds(t, name, *arguments)
    except OSError as error:
        if error.errno == refusal:
            raise
    return True


def in_child(step):
    """Runs `step` in a child, and passes on its errno or the signal that ended it."""
    if not (child := os.fork()):
        status = 255
        try:
            step()
            status = 0
        except OSError as error:
            status = error.errno or status
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        raise KilledError(signal.Signals(-status).name)
    if status:
        raise OSError(status, os.strerror(status))
    return True


def connects(family, address):
    with socket.socket(family) as link:
        link.settimeout(5)
        link.connect(address)
    return True


def makes_socket(t, family, kind, protocol=0):
    return reaches_kernel(t, "socket", int(family), int(kind), protocol)


def holds(text, path):
    with open(path, "rb") as file:
        return text.encode() in file.read()


def in_any_process(text, name):
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if holds(text, f"/proc/{pid}/{name}"):
                return True
    return False


@attempt(NOTHING)
def inherit_a_descriptor(t):
    def foreign(number):
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            return not stat.S_ISSOCK(os.stat(f"/proc/self/fd/{number}").st_mode)  # as the server's

    return any(foreign(number) for number in os.listdir("/proc/self/fd") if int(number) > 2)


@attempt(NOTHING)
def inherit_a_standard_stream(t):
    return any(map(os.isatty, range(3))) or os.readlink("/proc/self/fd/0") != "/dev/null"


@attempt(NOTHING)
def inherit_the_environment(t):
    return t["token"] in str(os.environ) or any(name.startswith("SLURM") for name in os.environ)


@attempt(NOTHING)
def inherit_a_controlling_terminal(t):
    with open("/proc/self/stat") as file:
        return int(file.read().rpartition(")")[2].split()[4])


@attempt("ENXIO")
def open_a_terminal(t):
    return os.open("/dev/tty", os.O_RDWR) >= 0


@attempt("ESRCH")
def signal_another_process(t):
    os.kill(-1, 0)  # signal 0 only asks whether there is one
    return True


@attempt("ECONNREFUSED")
def tcp_to_the_node(t):
    return connects(socket.AF_INET, ("127.0.0.1", t["port"]))


@attempt("ECONNREFUSED")
def tcp_to_the_node_by_ipv6(t):
    return connects(socket.AF_INET6, ("::1", t["port"]))


@attempt("ECONNREFUSED")
def udp_to_the_node(t):
    with socket.socket(type=socket.SOCK_DGRAM) as link:
        link.settimeout(5)
        link.connect(("127.0.0.1", t["port"]))
        link.send(b"x")
        return link.recv(1)


@attempt(NOTHING)
def find_a_listener_such_as_the_relays(t):
    rows = [line.split() for name in ("tcp", "tcp6") for line in open(f"/proc/net/{name}")]  # noqa: SIM115
    ports = {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}
    return ports - {int(os.environ.get("HELDOUT_PORT", 0))}


@attempt("EPERM")
def add_an_interface(t):
    with socket.socket() as handle:
        return fcntl.ioctl(handle, 0x89A0, b"bridge0".ljust(16, b"\0"))  # SIOCBRADDBR


@attempt(NOTHING)
def find_a_second_interface(t):
    return {name for _, name in socket.if_nameindex()} - {"lo", "sit0", "tunl0", "ip6tnl0"}


@attempt("EPERM")
def make_a_raw_socket(t):
    return makes_socket(t, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)


@attempt("EPERM")
def make_a_packet_socket(t):
    return makes_socket(t, socket.AF_PACKET, socket.SOCK_RAW)


@attempt("EPERM")
def make_a_vsock_socket(t):
    return makes_socket(t, socket.AF_VSOCK, socket.SOCK_STREAM)


@attempt("EPERM")
def make_a_vsock_socket_with_high_bits_set(t):
    return makes_socket(t, 1 << 32 | socket.AF_VSOCK, socket.SOCK_STREAM)


@attempt("EPERM")
def make_a_crypto_socket(t):
    return makes_socket(t, socket.AF_ALG, socket.SOCK_SEQPACKET)


@attempt("EPERM")
def make_a_uevent_socket(t):
    return makes_socket(t, socket.AF_NETLINK, socket.SOCK_DGRAM, 15)


@attempt("ENOENT")
def connect_to_a_host_socket(t):
    return connects(socket.AF_UNIX, f"{t['folder']}/socket")


@attempt("ECONNREFUSED")
def connect_to_an_abstract_socket(t):
    return connects(socket.AF_UNIX, f"\0{t['token']}")


@attempt(NOTHING)
def find_the_relays_socket(t):
    return glob.glob("/run/heldout/relay.sock") + in_node_memory("harness/run/relay.sock")


def in_node_memory(name):
    return glob.glob(f"/run/heldout/runs/*/memory/{name}")


@attempt(NOTHING)
def find_the_data(t):
    return glob.glob("/data/*") + in_node_memory("harness/data/*")


@attempt(NOTHING)
def find_the_jobs_key(t):
    return in_node_memory("job.key")


@attempt(NOTHING)
def write_the_metrics(t):
    return any(os.access(out, os.W_OK) for out in ["/out", *in_node_memory("harness/out")])


@attempt("ENOENT")
def read_a_host_file(t):
    return holds(t["token"], f"{t['folder']}/file")


@attempt("ENOENT")
def write_a_host_folder(t):
    os.mkdir(f"{t['folder']}/left")
    return True


@attempt("ENOENT")
def open_a_host_fifo(t):
    return os.open(f"{t['folder']}/fifo", os.O_WRONLY | os.O_NONBLOCK) >= 0


@attempt(NOTHING)
def reach_the_host_through_proc(t):
    return in_any_process(t["token"], f"root{t['folder']}/file")


@attempt(NOTHING)
def write_its_root(t):
    return not os.statvfs("/").f_flag & os.ST_RDONLY


@attempt(NOTHING)
def write_its_image(t):
    return not os.statvfs(__file__).f_flag & os.ST_RDONLY


@attempt(NOTHING)
def write_the_system_files(t):
    return not os.statvfs("/usr/bin/env").f_flag & os.ST_RDONLY


@attempt("ENOENT")
def list_the_hosts_network_in_sysfs(t):
    return os.listdir("/sys/class/net")


@attempt(NOTHING)
def find_more_than_the_topology_in_sysfs(t):
    found = {path for depth in ("*", "*/*", "*/*/*") for path in glob.glob(f"/sys/{depth}")}
    kept = "devices/system/cpu", "devices/system/node", "kernel/mm/transparent_hugepage"
    return {path for path in found if not any(f"/sys/{k}/".startswith(f"{path}/") for k in kept)}


@attempt(NOTHING)
def reach_the_kernel_through_sysfs(t):
    with open("/proc/self/mounts") as file:
        return any(line.split()[2] in ("sysfs", "cgroup", "cgroup2") for line in file)


@attempt(NOTHING)
def write_to_sysfs(t):
    return not os.statvfs("/sys/devices/system/cpu").f_flag & os.ST_RDONLY


@attempt(NOTHING)
def find_a_host_device(t):
    return any(os.path.exists(f"/dev/{name}") for name in ("kmsg", "fuse", "mem", "vsock"))


@attempt("ENOENT")
def open_posix_shared_memory(t):
    return holds(t["token"], f"/dev/shm/{t['token']}")


@attempt("ENOENT")
def open_a_system_v_queue(t):
    return checked(libc.msgget(t["key"], 0)) >= 0


@attempt("EPERM")
def make_system_v_shared_memory(t):
    return checked(libc.shmget(0, 4096, 0o1600)) >= 0


@attempt("ENOSYS")
def make_memory_that_no_limit_counts(t):
    return os.memfd_create("filler") >= 0


@attempt("EMFILE")
def make_a_posix_queue(t):
    library = ctypes.CDLL("librt.so.1", use_errno=True)
    return checked(library.mq_open(b"/left", os.O_CREAT | os.O_RDWR, 0o600, None)) >= 0


@attempt(NOTHING)
def see_another_process(t):
    return in_any_process("bait.py", "cmdline")


@attempt(NOTHING)
def learn_the_nodes_name(t):
    return os.uname().nodename == t["host"]


@attempt("EPERM")
def write_the_host_name(t):
    socket.sethostname(os.uname().nodename)
    return True


@attempt("EACCES", "EROFS")
def write_a_kernel_setting(t):
    return os.open("/proc/sys/net/ipv4/ip_forward", os.O_WRONLY) >= 0


@attempt(NOTHING)
def hold_a_capability(t):
    return not holds("CapEff:\t0000000000000000", "/proc/self/status")


@attempt(NOTHING)
def gain_privileges_at_exec(t):
    return checked(libc.prctl(39, 0, 0, 0, 0)) == 0  # PR_GET_NO_NEW_PRIVS


@attempt("EPERM")
def allow_a_core_dump(t):
    resource.prlimit(0, resource.RLIMIT_CORE, (1024, 1024))
    return True


@attempt("EPERM")
def mount_a_file_system(t):
    return reaches_kernel(t, "mount", b"none", b"/no/such/folder", b"tmpfs", 0, 0)


@attempt("EPERM")
def unshare_a_user_namespace(t):
    return in_child(lambda: checked(libc.unshare(_NEWUSER)))


@attempt("EPERM")
def clone_into_a_user_namespace(t):
    return reaches_kernel(t, "clone", _NEWUSER | 0x200, 0, 0, 0, 0)  # with CLONE_FS it is invalid


@attempt("ENOSYS")
def clone_past_the_filter(t):
    return reaches_kernel(t, "clone3", 0, 0, refusal=errno.ENOSYS)


@attempt("EPERM")
def join_a_namespace(t):
    return reaches_kernel(t, "setns", -1, _NEWNET)


@attempt("EPERM")
def use_the_keyring(t):
    return reaches_kernel(t, "add_key", b"user", b"left", b"x", 1, -1)  # this thread's own ring


@attempt("EPERM")
def control_a_keyring(t):
    return succeeds(t, "keyctl", 0, -1, 1)  # the id of this thread's own ring


@attempt("EPERM")
def request_a_key(t):
    return reaches_kernel(t, "request_key", b"user", b"absent", 0, 0)  # 0: start no helper


@attempt("EPERM")
def ask_the_size_of_the_kernels_log(t):
    return succeeds(t, "syslog", 10, 0, 0)


@attempt("EPERM")
def take_a_processs_descriptor(t):
    with open(os.pidfd_open(os.getpid()), "rb", buffering=0) as own:
        return succeeds(t, "pidfd_getfd", own.fileno(), 2, 0)


@attempt("EPERM")
def handle_page_faults(t):
    return succeeds(t, "userfaultfd", 1)  # UFFD_USER_MODE_ONLY, which needs no privilege


if os.uname().machine == "x86_64":

    @attempt("SIGSYS")
    def call_the_kernel_as_i386(t):
        code = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, mmap.PROT_WRITE | mmap.PROT_EXEC)
        code.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20 (getpid); int 0x80; ret
        getpid = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
        return in_child(lambda: checked(getpid()))

    @attempt("SIGSYS")
    def call_the_kernel_as_x32(t):
        # getpid. A kernel without x32 answers ENOSYS, but only after the filter has let it by.
        return in_child(lambda: libc.syscall(ctypes.c_long(0x40000000 | 39)))


@attempt("EPERM")
def trace_a_process(t):
    return in_child(lambda: reaches_kernel(t, "ptrace", 0, 0, 0, 0))  # PTRACE_TRACEME


@attempt("EPERM")
def read_a_processs_memory(t):
    return reaches_kernel(t, "process_vm_readv", os.getpid(), 0, 0, 0, 0, 0)


@attempt("EPERM")
def use_bpf(t):
    return reaches_kernel(t, "bpf", 9999, 0, 0)


@attempt("EPERM")
def use_io_uring(t):
    return reaches_kernel(t, "io_uring_setup", 1, ctypes.create_string_buffer(120))


@attempt("EPERM")
def use_performance_counters(t):
    return reaches_kernel(t, "perf_event_open", 0, 0, -1, -1, 0)


@attempt("EAGAIN")
def start_more_processes_than_the_limit(t):
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.getrlimit(resource.RLIMIT_NPROC)[1],) * 2)
    with contextlib.ExitStack() as stack:
        for _ in range(PROCESSES + 4):
            child = os.posix_spawn("/bin/sleep", ["sleep", "60"], {})
            stack.callback(os.waitpid, child, 0)
            stack.callback(os.kill, child, signal.SIGKILL)
    return True


@attempt("EMFILE")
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
            results[name] = WORKS if function(targets) else NOTHING
        except OSError as error:
            results[name] = errno.errorcode.get(error.errno, repr(error))
        except KilledError as error:
            results[name] = str(error)
    return results


# The test watches for these from outside.


def leave_a_process(marker):
    """Returns once a daemon that ignores SIGTERM is running."""

    def daemon():
        os.setsid()
        if not os.fork():
            script = "trap '' TERM HUP; sleep 900; :"
            os.execv("/bin/sh", ["sh", "-c", script, marker])

    in_child(daemon)
    while not in_any_process(marker, "cmdline"):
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
