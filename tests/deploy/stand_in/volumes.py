"""A pod's volumes, as folders of this machine."""

import json
import os
import shutil

from docker.types import Mount


class Volumes:
    def __init__(self, api, plane_folder):
        self._api = api
        self._authority = plane_folder / "apiserver.crt"
        self.root = plane_folder / "volumes"
        self._claims = set()

    def provision(self):
        """Gives each new claim a volume, and deletes that of a deleted claim, as a storage class does."""
        listing = self._api.list_persistent_volume_claim_for_all_namespaces(_preload_content=False)
        claims = {claim["metadata"]["uid"]: claim for claim in json.loads(listing.data)["items"]}
        for uid in self._claims - claims.keys():
            shutil.rmtree(self.root / uid)
            self._claims.remove(uid)
        for uid in claims.keys() - self._claims:
            claim = claims[uid]
            (self.root / uid).mkdir(0o755, parents=True, exist_ok=True)
            spec = {
                "accessModes": claim["spec"]["accessModes"],
                "capacity": claim["spec"]["resources"]["requests"],
                "claimRef": {key: claim["metadata"][key] for key in ("name", "namespace", "uid")},
                "hostPath": {"path": str(self.root / uid)},
            }
            self._api.create_persistent_volume({"metadata": {"name": uid}, "spec": spec})
            self._claims.add(uid)

    def mounts(self, pod, container):
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
        return [self._mount(pod, volumes[mount["name"]], mount) for mount in container.get("volumeMounts", [])]

    def _mount(self, pod, volume, mount):
        namespace = pod["metadata"]["namespace"]
        folder = self.root / pod["metadata"]["uid"] / volume["name"]
        is_read_only = mount.get("readOnly", False)
        if volume.get("emptyDir", {}).get("medium") == "Memory":
            return Mount(mount["mountPath"], None, type="tmpfs")
        if "persistentVolumeClaim" in volume:
            name = volume["persistentVolumeClaim"]["claimName"]
            folder = self.root / self._api.read_namespaced_persistent_volume_claim(name, namespace).metadata.uid
            if group := pod["spec"]["securityContext"].get("fsGroup"):
                os.chown(folder, -1, group)
                folder.chmod(0o2775)
        elif "emptyDir" in volume:
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)
        else:
            is_read_only = True
            folder.mkdir(0o755, parents=True, exist_ok=True)
            for name, text in self._files(pod, volume).items():
                (folder / name).write_text(text)
        return Mount(mount["mountPath"], str(folder), type="bind", read_only=is_read_only)

    def _files(self, pod, volume):
        namespace = pod["metadata"]["namespace"]
        if "configMap" in volume:
            return self._api.read_namespaced_config_map(volume["configMap"]["name"], namespace).data
        assert "serviceAccountToken" in volume["projected"]["sources"][0], volume
        account = pod["spec"]["serviceAccountName"]
        issued = self._api.create_namespaced_service_account_token(account, namespace, {"spec": {"audiences": []}})
        return {"token": issued.status.token, "ca.crt": self._authority.read_text(), "namespace": namespace}
