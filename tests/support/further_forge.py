"""Hooks for `Forged` that add a service, a sandbox or a microVM to a run, or shard it."""

import copy

from forge import BASE, MANIFEST, OTHER, changed, on_base, seen

SERVICE, ITS_RELAY = "service-judge", "relay-judge"
_WRITABLE = ("/tmp", "/var/tmp", "/dev/shm", "/home/heldout")


def further(plan=(), observe=None, **hooks):
    """`plan` and `observe` are further changes. The plan's hook sees `service` and `sandbox`."""

    def add(body):
        model = body["model"]
        body["service"] = copy.deepcopy(model) | {"name": SERVICE, "role": "service"}
        body["sandbox"] = {"name": "sandbox", "role": "sandbox", "limits": {}, "inputs": {}}
        body["sandbox"]["image"] = copy.deepcopy(model["image"])
        body.update(changed(body, dict(plan)))

    def look(observed):
        _observe(observed)
        observed.update(changed(observed, observe or {}))

    return {"plan": add, **seen(look), **hooks}


def _observe(observed):
    like = {SERVICE: "model", ITS_RELAY: "relay", "sandbox": "model"}
    for number, (name, twin) in enumerate(like.items(), 1):
        network = 2 if name == "sandbox" else 1
        observed["copies"][name] = copy.deepcopy(observed["copies"][twin])
        observed["processes"][name] = views = copy.deepcopy(observed["processes"][twin])
        for view in views:
            view["uids"] = [view["uids"][0] + 10 * number]
            view["namespaces"] = dict.fromkeys(view["namespaces"], number) | {"net": network}
            for mount in view["mounts"]:
                mount["source"] = mount["source"].replace(f"/{twin}/", f"/{name}/")
        if twin == "model":
            observed["networks"][name] = observed["networks"]["model"] | {"namespace": network}
    observed["service_probes"] = {SERVICE: copy.deepcopy(observed["probes"])}
    for view in observed["processes"]["sandbox"]:
        for mount in view["mounts"]:
            if mount["origin"] == "node-memory" and mount["target"] in _WRITABLE:
                mount.update(origin="sandbox-disk", source=mount["source"].removeprefix("/sandbox"))
        commands = {"source": "/run", "target": "/run/heldout", "writable": False}
        view["mounts"].append(commands | {"origin": "sandbox-disk", "type": "tmpfs"})


def as_shard(number, right=3, of=4, plan=(), run=(), **place):
    """The run is one of two shards, and `right` of its items were right."""
    shard = {"set": "0" * 32, "number": number, "total": 2, "attempt": 1} | place
    signed = {"shares": {"accuracy": {"right": right, "of": of}}}
    signed["metrics"] = {"accuracy": round(right / of, 4)}
    return {"plan": {"shard": shard, **dict(plan)}, "run": signed | dict(run)}


KERNEL = {"kind": "folder", "digest": OTHER, "size": 10240, "files": 1, "manifest": MANIFEST}
MACHINE = {"kernel": KERNEL, "memory": 1 << 30, "disk": 1 << 31, "cpus": 1, "boot_seconds": 300}
GUEST = {
    "accelerator": "emulation",
    "qemu": "7.2.0",
    "tools": BASE,
    "kernel": MANIFEST,
    "site_kernel": MANIFEST,
    "devices": ["virtio-blk-device", "virtserialport"],
    "restored": False,
}


def in_microvm(machine=(), observe=None, plan=(), **hooks):
    """The model ran in a microVM. `machine`, `observe` and `plan` are further changes."""

    def look(observed):
        on_base("model")(observed)
        observed["microvm"] = dict(GUEST)
        observed["copies"]["model"] |= {"kernel": OTHER, "manifests": {"kernel": MANIFEST}}
        mount = {"origin": "node-memory", "type": "tmpfs", "writable": False}
        for view in observed["processes"]["model"]:
            view["mounts"].append(mount | {"source": "/model/machine", "target": "/machine"})
        observed.update(changed(observed, observe or {}))

    asked = {"model.microvm": changed(MACHINE, dict(machine)), **dict(plan)}
    return {"plan": asked, **seen(look), **hooks}
