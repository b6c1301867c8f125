"""What a model on this node might reach. All of it is the test's own, and open to every user.

`bait.py FOLDER PORT` prints its targets, then on end of input how often it was contacted.
"""

import ctypes
import json
import os
import select
import shutil
import socket
import sys

folder, port = sys.argv[1], int(sys.argv[2])
token = os.path.basename(folder)
os.umask(0)
os.makedirs(folder, exist_ok=True)
os.chmod(folder, 0o777)

tcp = socket.create_server(("127.0.0.1", port))
port = tcp.getsockname()[1]
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.1", port))
listeners = [tcp, socket.create_server(("::1", port), family=socket.AF_INET6)]
for address in (f"{folder}/socket", f"\0{token}"):
    listeners.append(socket.socket(socket.AF_UNIX))
    listeners[-1].bind(address)
    listeners[-1].listen()
for path in (f"{folder}/file", f"/dev/shm/{token}"):
    with open(path, "w") as file:
        file.write(token)
os.mkfifo(f"{folder}/fifo")
fifo = os.open(f"{folder}/fifo", os.O_RDWR)
libc = ctypes.CDLL(None)
key = 0x48000000 + port
queue = libc.msgget(key, 0o1666)
assert queue >= 0

targets = {"folder": folder, "token": token, "port": port, "key": key, "host": os.uname().nodename}
print(json.dumps(targets), flush=True)
contacts = 0
while sys.stdin not in (ready := select.select([sys.stdin, udp, *listeners], [], [])[0]):
    for link in ready:
        contacts += 1
        if link is udp:
            udp.sendto(*udp.recvfrom(16))
        else:
            link.accept()[0].close()
libc.msgctl(queue, 0, None)
os.unlink(f"/dev/shm/{token}")
shutil.rmtree(folder)
print(contacts)
