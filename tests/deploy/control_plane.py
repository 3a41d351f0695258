"""A real etcd, API server, controller manager and scheduler, on loopback."""

import contextlib
import json
import secrets
import subprocess

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.helpers import eventually, free_port, require_programs


class ControlPlane:
    def __init__(self, folder, cleanup):
        require_programs("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self._cleanup = cleanup
        token, etcd, peer = secrets.token_hex(16), *(f"http://127.0.0.1:{free_port()}" for _ in range(2))
        (folder / "tokens").write_text(f"{token},admin,1,system:masters")
        key = folder / "accounts.key"
        pem = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
        key.write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*pem))
        self.admin = self.kubeconfig("admin", token)

        self._run(
            "etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync", f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peer}",
        )  # fmt: skip
        self._api_command = (
            "kube-apiserver", f"--etcd-servers={etcd}", f"--cert-dir={folder}", "--bind-address=127.0.0.1",
            f"--secure-port={self.address.split(':')[1]}", "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none", f"--token-auth-file={folder}/tokens", "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24", "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}",
            "--kubelet-preferred-address-types=InternalIP",
        )  # fmt: skip
        self.start_api_server()
        alone = (f"--kubeconfig={self.admin}", "--leader-elect=false", "--secure-port=0")
        # The node sends no heartbeats, so the controller that would evict its pods is left out.
        controllers = ("--controllers=*,-node-lifecycle-controller", f"--service-account-private-key-file={key}")
        self._run("kube-controller-manager", *alone, *controllers, f"--root-ca-file={folder}/apiserver.crt")
        self._run("kube-scheduler", *alone)
        self._await("get", "serviceaccount", "default", "-n", "default")

    def start_api_server(self):
        self.api_server = self._run(*self._api_command)
        self._await("get", "--raw", "/readyz")

    def kubeconfig(self, name, token, address=None):
        cluster = {
            "server": f"https://{address or self.address}",
            "certificate-authority": f"{self.folder}/apiserver.crt",
        }
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name, "namespace": "rl"}}],
            "current-context": "test",
        }
        (self.folder / name).write_text(json.dumps(settings))
        return str(self.folder / name)

    def kubectl(self, *arguments, given=None):
        command = ["kubectl", f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache", *map(str, arguments)]
        done = subprocess.run(command, input=given and json.dumps(given), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def _await(self, *arguments):
        def works():
            with contextlib.suppress(RuntimeError):
                return self.kubectl(*arguments)

        eventually(works, 120)

    def _run(self, *command):
        with (self.folder / f"{command[0]}.log").open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process
