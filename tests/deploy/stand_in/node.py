"""Registers the node, and gives each pod that is scheduled on it a `Pod`."""

import contextlib
import json
import secrets
import shutil
import socket
import threading

import docker
from kubernetes import client, config

from tests.deploy.stand_in.pod import API_ERRORS, Pod
from tests.deploy.stand_in.streams import StreamServer, relay
from tests.deploy.stand_in.volumes import Volumes

NAME = "test-node"


class Node:
    def __init__(self, plane, cleanup, images=None):
        """`images` maps the names in pods to those in the engine, where they differ."""
        self.api = client.CoreV1Api(config.new_client_from_config(plane.admin))
        self.engine = cleanup.enter_context(contextlib.closing(docker.from_env(max_pool_size=50)))
        self.images = images or {}
        self.volumes = Volumes(self.api, plane.folder)
        cleanup.callback(shutil.rmtree, self.volumes.root, ignore_errors=True)
        # An internal network lets nothing out of this machine.
        self.network = self.engine.networks.create(f"remote-sim-pods-{secrets.token_hex(4)}", internal=True)
        cleanup.callback(self.network.remove)
        self.network.reload()
        self.gateway = self.network.attrs["IPAM"]["Config"][0]["Gateway"]
        self.api_port = self._lead_to_api_server(plane.address, cleanup)
        self.pods = {}
        streams = StreamServer(self.pod_named, cleanup)
        status = {
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": streams.port}},
        }
        self.api.create_node({"metadata": {"name": NAME, "labels": {"kubernetes.io/hostname": NAME}}, "status": status})
        self.api.patch_node(NAME, {"spec": {"taints": []}})
        self.set_cpus(100)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        cleanup.callback(self._close)

    def set_cpus(self, cpus):
        """What the scheduler may hand out."""
        room = {"cpu": str(cpus), "memory": "200Gi", "pods": "100"}
        self.api.patch_node_status(NAME, {"status": {"capacity": room, "allocatable": room}})

    def pod_named(self, name):
        return next(pod for pod in list(self.pods.values()) if pod.name == name)

    def _lead_to_api_server(self, address, cleanup):
        listener = cleanup.enter_context(socket.create_server((self.gateway, 0)))
        cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
        host, port = address.split(":")

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    relay(listener.accept()[0], socket.create_connection((host, int(port))))

        threading.Thread(target=accept, daemon=True).start()
        return listener.getsockname()[1]

    def _run(self):
        while not self._done.wait(0.3):
            with contextlib.suppress(*API_ERRORS):
                self.volumes.provision()
                listing = self.api.list_pod_for_all_namespaces(
                    field_selector=f"spec.nodeName={NAME}", _preload_content=False
                )
                found = {pod["metadata"]["uid"]: pod for pod in json.loads(listing.data)["items"]}
                for uid in self.pods.keys() - found.keys():
                    self.pods.pop(uid).remove()
                for uid, manifest in found.items():
                    if uid not in self.pods:
                        self.pods[uid] = Pod(self, manifest)
                    self.pods[uid].manifest = manifest

    def _close(self):
        self._done.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.remove()
