"""Runs `zctl exec` at a terminal, as a person would. Its arguments are that command."""

import fcntl
import os
import pty
import struct
import sys
import termios

pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], sys.argv[1:])


def resize(rows, columns):
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def expect(text):
    seen = b""
    while text not in seen:
        seen += os.read(terminal, 4096)


resize(30, 100)
os.write(terminal, b"echo ready-$((6 * 7))\n")
expect(b"ready-42")
resize(41, 123)
os.write(terminal, b'until [ "$(stty size)" = "41 123" ]; do :; done; echo resized-$((6 * 7))\n')
expect(b"resized-42")
os.write(terminal, b"sh -c 'echo busy-$((6 * 7)); exec cat'\n")
expect(b"busy-42")
os.write(terminal, b"\x03")
expect(b"^C")
os.write(terminal, b"exit 7\n")
try:
    expect(b"the end")
except OSError:
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
