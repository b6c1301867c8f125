"""What a container of a version 1 plan has, and may have."""

from heldout.formats.sandbox import Folder, SandboxRules

RULES = SandboxRules(
    folders=(
        Folder("tmp", "/tmp", writable=True),
        Folder("var-tmp", "/var/tmp", writable=True),
        Folder("shm", "/dev/shm", writable=True),
        Folder("home", "/home/heldout", writable=True),
    ),
    inputs=Folder("inputs", "/inputs", writable=False),
    data=Folder("data", "/data", writable=False),
    harness_folders=(
        Folder("out", "/out", writable=True),
        Folder("run", "/run/heldout", writable=False),
    ),
    code_target=None,
    root_types=("overlay", "squashfs", "fuse.squashfuse", "fuse.squashfuse_ll", "tmpfs"),
    private_mounts={
        "/proc": "proc",
        "/dev": "tmpfs",
        "/dev/shm": "tmpfs",
        "/dev/pts": "devpts",
        "/dev/mqueue": "mqueue",
        "/etc/passwd": "tmpfs",
        "/etc/group": "tmpfs",
        "/etc/hosts": "tmpfs",
        "/etc/hostname": "tmpfs",
        "/etc/resolv.conf": "tmpfs",
    },
    devices=r"/dev/(null|zero|full|random|urandom|tty)",
    gpu_devices=r"/dev/nvidia[\w/-]*",
    gpu_libraries="/.singularity.d/libs",
    gpu_programs=r"nvidia-[\w-]+",
)
