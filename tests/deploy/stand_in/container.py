"""Starts a pod's container, with its user, read-only root, variables, limit and volumes."""

import base64
import re

from docker.types import Mount
from kubernetes.utils import parse_quantity

from tests.deploy.images import BORROWED, OFFLINE

_API_HOST = "kubernetes.default.svc"


def start_container(node, pod, spec):
    variables = {variable["name"]: _value(node.api, pod, variable) for variable in spec.get("env", [])}

    def expanded(words):
        return words and [
            re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1], found[0]), word) for word in words
        ]

    security = {**pod["spec"]["securityContext"], **spec["securityContext"]}
    image = node.engine.images.get(node.images.get(spec["image"], spec["image"]))
    # Without a group, the runtime takes the user's from the image's /etc/passwd.
    user = ":".join(str(security[key]) for key in ("runAsUser", "runAsGroup") if key in security)
    borrowed = [Mount(target, source, type="bind", read_only=True) for source, target in BORROWED.items()]
    container = node.engine.containers.create(
        image.id,
        expanded(spec.get("args")),
        entrypoint=expanded(spec.get("command")),
        working_dir=spec.get("workingDir"),
        environment={
            **OFFLINE,
            "KUBERNETES_SERVICE_HOST": _API_HOST,
            "KUBERNETES_SERVICE_PORT": node.api_port,
            **variables,
        },
        extra_hosts={_API_HOST: node.gateway},
        hostname=pod["metadata"]["name"],
        user=user,
        group_add=[str(security["fsGroup"])] if "fsGroup" in security else [],
        read_only=security.get("readOnlyRootFilesystem", False),
        cap_drop=security["capabilities"]["drop"],
        security_opt=[] if security["allowPrivilegeEscalation"] else ["no-new-privileges"],
        mounts=[*node.volumes.mounts(pod, spec), *borrowed],
        mem_limit=int(parse_quantity(spec["resources"]["limits"]["memory"])),
        healthcheck={"test": ["NONE"]},
        network=node.network.name,
        use_config_proxy=False,
    )
    try:
        container.start()
    except BaseException:
        container.remove(force=True)
        raise
    return container


def _value(api, pod, variable):
    if "valueFrom" not in variable:
        return variable.get("value", "")
    if field := variable["valueFrom"].get("fieldRef"):
        return pod["metadata"]["labels"][re.fullmatch(r"metadata\.labels\['(.+)'\]", field["fieldPath"])[1]]
    source = variable["valueFrom"]["secretKeyRef"]
    secret = api.read_namespaced_secret(source["name"], pod["metadata"]["namespace"])
    return base64.b64decode(secret.data[source["key"]]).decode()
