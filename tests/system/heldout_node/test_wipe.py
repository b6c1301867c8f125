"""The wipe itself, on a tmpfs in a mount namespace of the test's own."""

import functools
import os
import shutil
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from heldout_node import linux
from heldout_node.root import wipe

SECRET = b"a private item"


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setattr(wipe, "_PATIENCE", 0.5)
    (tmp_path / "memory").mkdir()
    return tmp_path / "memory"


def source(memory):
    return f"test-{os.getpid()}-{memory.parent.name}"


def mounted(test):
    """Runs the test in a thread, which alone enters the namespace and takes it along as it ends."""

    def inside(memory, **others):
        linux.private_mounts()
        linux.mount(source(memory), memory, "tmpfs", options="size=64m")
        test(memory, **others)

    @functools.wraps(test)
    def outside(**arguments):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(inside, **arguments).result()

    return outside


def planted(path, data=SECRET, offset=0, **where):
    """A new file, and a descriptor that outlives its name."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, **where)
    assert os.pwrite(descriptor, data, offset) == len(data)
    return open(descriptor, "rb", buffering=0)


def assert_zeroed(file, size=None, offset=0):
    size = size or len(SECRET)
    with file:
        assert os.pread(file.fileno(), size, offset) == bytes(size)


def assert_emptied(memory):
    assert wipe.overwrite(memory)
    assert os.listdir(memory) == []


@pytest.mark.parametrize("size", [1, 4096, 4097, (3 << 20) + 1])
@mounted
def test_every_byte_is_zeroed_and_the_mount_goes(memory, size):
    file = planted(memory / "item", b"x" * size)
    assert_emptied(memory)
    assert os.fstat(file.fileno()).st_size == size
    assert_zeroed(file, size)
    assert wipe.unmount(memory, source(memory))
    assert not memory.exists()
    assert wipe.overwrite(memory) and wipe.unmount(memory, source(memory))


class LateThread(wipe.Thread):
    def run(self):
        time.sleep(0.1)
        super().run()


class NoThread(wipe.Thread):
    def start(self):
        raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("thread", [LateThread, NoThread])
@mounted
def test_large_files_are_zeroed_and_freed_by_the_end(memory, monkeypatch, thread):
    monkeypatch.setattr(wipe, "Thread", thread)
    for name in "ab":
        (memory / name).write_bytes(b"x" * wipe._LARGE)
    held = (memory / "b").open("rb")
    assert_emptied(memory)
    assert shutil.disk_usage(memory).used == wipe._LARGE
    assert_zeroed(held, wipe._LARGE)


@mounted
def test_a_tree_deeper_than_any_path_or_stack(memory):
    folder = os.open(memory, os.O_RDONLY)
    for _ in range(20_000):
        os.mkdir("d", dir_fd=folder)
        folder, above = os.open("d", os.O_RDONLY, dir_fd=folder), folder
        os.close(above)
    file = planted("item", dir_fd=folder)
    os.close(folder)
    assert_emptied(memory)
    assert_zeroed(file)


@pytest.mark.parametrize("offset", [1 << 40, (1 << 63) - 65540, (1 << 63) - 4100, (1 << 63) - 100])
@mounted
def test_a_sparse_file_larger_than_the_node(memory, offset):
    file = planted(memory / "item", offset=offset)
    os.pwrite(file.fileno(), SECRET, 5000)
    # A pipe keeps hold of the pages themselves, even if the file is cut short.
    reader, writer = os.pipe()
    assert os.splice(file.fileno(), writer, len(SECRET), offset) == len(SECRET)
    os.close(writer)
    assert_emptied(memory)
    assert_zeroed(file, offset=5000)
    with open(reader, "rb") as pages:
        assert pages.read() == bytes(len(SECRET))


@mounted
def test_memory_with_no_block_or_inode_to_spare(memory):
    (memory / "folder").mkdir()
    file = planted(memory / "folder/item", b"x" * (64 << 20))
    linux.mount("", memory, flags=linux.REMOUNT, options="nr_inodes=3")
    space = os.statvfs(memory)
    assert (space.f_bfree, space.f_ffree) == (0, 0)
    assert_emptied(memory)
    assert_zeroed(file, 64 << 20)


@mounted
def test_odd_names_and_modes_and_nothing_is_printed(memory, capfd):
    files = []
    for name in map(os.fsdecode, (b"\xff\xfe", b"a\nb", b"-rf", b" ", b"...", b"*", b"n" * 255)):
        (memory / name).mkdir()
        files.append(planted(memory / name / name))
        for path in (memory / name / name, memory / name):
            os.chown(path, 12345, 12345)
            path.chmod(0)
    assert_emptied(memory)
    for file in files:
        assert_zeroed(file)
    assert capfd.readouterr() == ("", "")


@mounted
def test_links_are_not_followed_and_a_fifo_is_not_waited_for(memory):
    outside = memory.with_name("outside")
    outside.mkdir()
    (outside / "theirs").write_bytes(SECRET)
    links = {"file": outside / "theirs", "folder": outside, "loop": "loop", "dangling": "gone"}
    for name, target in links.items():
        (memory / name).symlink_to(target)
    os.mkfifo(memory / "fifo")
    os.mknod(memory / "socket", stat.S_IFSOCK)
    file = planted(memory / "item")
    os.link(memory / "item", memory / "twin")
    assert_emptied(memory)
    assert_zeroed(file)
    assert (outside / "theirs").read_bytes() == SECRET


@mounted
def test_a_file_that_cannot_be_overwritten_is_reported(memory):
    (memory / "folder").mkdir()
    (memory / "folder/item").write_bytes(SECRET)
    linux.mount("", memory, flags=linux.REMOUNT | linux.RDONLY)
    assert not wipe.overwrite(memory)
    linux.mount("", memory, flags=linux.REMOUNT)
    assert_emptied(memory)


@mounted
def test_a_held_mount_is_reported_until_it_is_let_go(memory):
    with planted(memory / "item"):
        assert_emptied(memory)
        assert not wipe.unmount(memory, source(memory))
        assert memory.is_mount()
    assert wipe.unmount(memory, source(memory))


@mounted
def test_a_users_own_mount_of_the_same_name_is_not_taken_for_ours(memory):
    assert wipe.unmount(memory, source(memory))
    script = f"mount -t tmpfs {source(memory)} /tmp; echo; exec cat"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, user=65534, group=65534, cwd="/", **pipes) as imitator:
        assert imitator.stdout.readline() == b"\n"
        assert wipe.unmount(memory, source(memory))


@mounted
def test_a_copy_of_the_mount_in_another_namespace_is_reported(memory):
    elsewhere = memory.with_name("elsewhere")
    elsewhere.mkdir()
    script = f"mount --bind {memory} {elsewhere}; echo; exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-ec", script], **pipes) as holder:
        assert holder.stdout.readline() == b"\n"
        for _ in range(2):  # the second time, our own mount has gone
            assert not wipe.unmount(memory, source(memory))
    assert wipe.unmount(memory, source(memory))
