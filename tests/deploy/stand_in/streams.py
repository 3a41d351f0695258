"""The node's side of `kubectl logs`, `exec` and `port-forward`, which the API server passes on.

The last two speak SPDY. Its streams are told apart here by the order in which they open, so that their compressed
headers need not be read. A port-forward therefore carries one connection at a time, to the pod's only port.
"""

import contextlib
import json
import socket
import ssl
import struct
import subprocess
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import trustme

_CONTROL = 0x8003  # The first bytes of a control frame of version 3.
_OPEN, _ACCEPT, _PING = 1, 2, 6
_LAST = 1
_FROM_LOOPBACK = """
import socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as server:
    server.sendall(sys.stdin.buffer.read())
    sys.stdout.buffer.write(server.makefile("rb").read())
"""


def relay(one, other):
    """Joins two sockets, until both have ended."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def run():
        with one, other:
            back = threading.Thread(target=pump, args=(other, one), daemon=True)
            back.start()
            pump(one, other)
            back.join()

    threading.Thread(target=run, daemon=True).start()


class StreamServer:
    def __init__(self, pod_named, cleanup):
        server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.pod_named = pod_named
        self.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cleanup.callback(server.shutdown)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)
        _, action, _, name, *_ = url.path.split("/")
        self.close_connection = True
        actions = {"containerLogs": self._logs, "exec": self._exec, "portForward": self._forward}
        with contextlib.suppress(EOFError, OSError):
            actions[action](self.server.pod_named(name), parse_qs(url.query))

    do_POST = do_GET

    def log_message(self, *_):
        pass

    def _logs(self, pod, query):
        self.send_response(200)
        self.send_header("Connection", "close")
        self.end_headers()
        for chunk in pod.container.logs(stream=True, follow="follow" in query):
            self.wfile.write(chunk)

    def _exec(self, pod, query):
        self._upgrade("v4.channel.k8s.io")
        verdict, output, errors = (self._next_stream() for _ in range(3))
        done = subprocess.run(["docker", "exec", pod.container.id, *query["command"]], capture_output=True)
        status = {"status": "Success"}
        if done.returncode:
            causes = [{"reason": "ExitCode", "message": str(done.returncode)}]
            status = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
        self._send(output, done.stdout)
        self._send(errors, done.stderr)
        self._send(verdict, json.dumps(status).encode())
        self._next_stream()  # Waits for the other side to close.

    def _forward(self, pod, _):
        self._upgrade("portforward.k8s.io")
        [port] = pod.spec["ports"]
        while True:
            errors, data = self._next_stream(), self._next_stream()
            request = b""
            while not request.endswith(b"\r\n\r\n"):
                request += self._next_frame()[1]
            command = ["docker", "exec", "-i", pod.container.id, "python3", "-c", _FROM_LOOPBACK]
            self._send(data, subprocess.check_output([*command, str(port["containerPort"])], input=request))
            self._send(errors, b"")

    def _upgrade(self, protocol):
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "SPDY/3.1")
        self.send_header("X-Stream-Protocol-Version", protocol)
        self.end_headers()
        self._deflater = zlib.compressobj()

    def _next_frame(self):
        """The id of a stream that has opened, or None, and the data that came."""
        header = self.rfile.read(8)
        if len(header) < 8:
            raise EOFError
        start, kind, flags_and_length = struct.unpack(">HHI", header)
        body = self.rfile.read(flags_and_length & 0xFFFFFF)
        if start != _CONTROL:
            return None, body
        if kind == _PING:
            self.wfile.write(header + body)
        if kind != _OPEN:
            return None, b""
        no_headers = self._deflater.compress(bytes(4)) + self._deflater.flush(zlib.Z_SYNC_FLUSH)
        self.wfile.write(struct.pack(">HHI", _CONTROL, _ACCEPT, 4 + len(no_headers)) + body[:4] + no_headers)
        return body[:4], b""

    def _next_stream(self):
        while not (stream := self._next_frame()[0]):
            pass
        return stream

    def _send(self, stream, data):
        """Sends all that a stream has, and ends it."""
        for start in range(0, len(data), 1 << 15):
            piece = data[start : start + (1 << 15)]
            self.wfile.write(stream + struct.pack(">I", len(piece)) + piece)
        self.wfile.write(stream + struct.pack(">I", _LAST << 24))
