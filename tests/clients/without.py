"""Runs a command under a seccomp filter, as a container's profile does. Its arguments: what to refuse, and the command."""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys

IO_URING_SETUP = 425
SOCKET = 41 if platform.machine() == "x86_64" else 198
CALL, FIRST_ARGUMENT = 0, 16
REFUSALS = {
    "io_uring": [(CALL, IO_URING_SETUP)],
    "netlink": [(CALL, SOCKET), (FIRST_ARGUMENT, socket.AF_NETLINK)],
}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x0005_0000, 0x7FFF_0000
SET_SECCOMP, SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2

refused, *command = sys.argv[1:]
steps = []
for field, value in REFUSALS[refused]:
    steps += [(LOAD, 0, 0, field), (JUMP_IF_EQUAL, 1, 0, value), (RETURN, 0, 0, ALLOW)]
steps.append((RETURN, 0, 0, FAIL | errno.EPERM))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
prctl = ctypes.CDLL(None).prctl
assert prctl(SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 and prctl(SET_SECCOMP, MODE_FILTER, program, 0, 0) == 0
os.execv(command[0], command)
