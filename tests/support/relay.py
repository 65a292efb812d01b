"""`relay.py SOCKET MODULE WORDS`: has the fork server run the module in this process's place."""

import json
import os
import signal
import socket
import sys

if __name__ == "__main__":
    to_the_launcher = [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(sys.argv[1])
        socket.send_fds(server, [b"-"], [0, 1, 2, *to_the_launcher])
        server.sendall(json.dumps([sys.argv[2:], dict(os.environ), os.getcwd()]).encode() + b"\n")
        status = int(server.recv(16))
    if status < 0:
        signal.raise_signal(-status)
    sys.exit(status)
