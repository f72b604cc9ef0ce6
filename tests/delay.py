"""A loopback proxy that delays each request: `python -m tests.delay PORT TARGET_PORT SECONDS`."""

import socket
import sys
import threading
import time
from contextlib import suppress


def copy(source, sink, delay):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            if delay:
                time.sleep(delay)
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def main(port, target, delay):
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        while True:
            client, _ = listener.accept()
            server = socket.create_connection(("127.0.0.1", int(target)))
            for way in (client, server, float(delay)), (server, client, 0):
                threading.Thread(target=copy, args=way, daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
