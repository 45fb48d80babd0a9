"""A link to a port on loopback, which a test can cut and restore."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """Listens at `.port`. While it is cut, all that is sent vanishes and nobody is told."""

    def __init__(self, port):
        self.target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.carried = bytearray()
        """The first megabyte, both ways."""
        self.dropped = 0
        """How many bytes have vanished."""
        self._lock = threading.Lock()
        self._sockets = []
        self._is_cut = self._damages = False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_cut = True

    def restore(self):
        """End the cut. Earlier connections have lost bytes, so they are closed."""
        with self._lock:
            sockets, self._sockets = self._sockets, []
            for each in sockets:
                _shut_down(each)
            self._is_cut = False

    def damage(self):
        """Change the last byte of the next chunk that passes."""
        self._damages = True

    def close(self):
        _shut_down(self._listener)
        self._listener.close()
        self.restore()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, socket.socket() as server, suppress(OSError):
            with self._lock:
                self._sockets += [client, server]
                is_cut = self._is_cut
                if not is_cut:
                    server.connect(("127.0.0.1", self.target))
            if is_cut:
                self._forward(client, server)
                return
            back = threading.Thread(target=self._forward, args=(server, client), daemon=True)
            back.start()
            self._forward(client, server)
            back.join()

    def _forward(self, source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if self._is_cut:
                    self.dropped += len(data)
                    continue
                if self._damages:
                    self._damages, data = False, data[:-1] + bytes([data[-1] ^ 1])
                if len(self.carried) < 1 << 20:
                    self.carried += data
                target.sendall(data)
        if not self._is_cut:
            _shut_down(target)


def _shut_down(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
