"""`at_a_terminal.py COMMAND...` runs it with a terminal and an open folder to pass on."""

import fcntl
import os
import sys
import termios

os.setsid()
far_end, terminal = os.openpty()
fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
os.dup2(terminal, 0)
os.set_inheritable(far_end, True)  # or the terminal would hang up
os.set_inheritable(os.open(os.path.dirname(__file__), os.O_RDONLY), True)
os.execv(sys.argv[1], sys.argv[1:])
