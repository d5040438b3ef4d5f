"""A stand-in for gcloud, which answers from a made-up cloud and reaches nothing.

Its documents have the fields of the TPU API's v2 Node, and its errors are worded as gcloud 528's.

    gcloud = Gcloud(tmp_path / "gcloud")
    gcloud.add("vm1", [("10.0.0.2", "192.0.2.2")])
    environment["PATH"] = gcloud.path("ssh")
"""

import json
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

PROJECT = "my-project"
ZONE = "europe-west4-a"

LOGGED_OUT = """\
You do not currently have an active account selected.
Please run:

  $ gcloud auth login

to obtain new credentials."""


class Gcloud:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "bin"
        self.bin.mkdir(parents=True)
        (folder / "calls").touch()
        command = shlex.join([sys.executable, "-IS", __file__, str(folder)])
        (self.bin / "gcloud").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (self.bin / "gcloud").chmod(0o755)
        self.cloud = {
            "nodes": {},
            # The defaults of `gcloud config`, each of which may be None.
            "project": PROJECT,
            "zone": ZONE,
            # By project.
            "metadata": {},
            # The OS Login profile's.
            "accounts": [],
            # By a word of the command: what to fail with, or what to print instead.
            "errors": {},
            "output": {},
            "warning": "",
            "prompts": False,
            "hangs": False,
            # No TPU VM is described until this many have been asked for.
            "together": 0,
        }
        self.set()

    def path(self, *programs):
        """A PATH with only the stand-in and these programs, so that the real one cannot run."""
        for program in programs:
            (self.bin / program).symlink_to(shutil.which(program))
        return str(self.bin)

    def set(self, **changes):
        assert set(changes) <= set(self.cloud)
        self.cloud |= changes
        (self.folder / "cloud.json").write_text(json.dumps(self.cloud))

    def add(self, name, workers, accelerator="v3-8", zone=ZONE, project=PROJECT, **fields):
        """Each worker is (internal address, external one or None). A field of None is left out."""
        resource = f"projects/{project}/locations/{zone}/nodes/{name}"
        node = {
            "name": resource,
            # A 64-bit integer is a string in the API's JSON.
            "id": str(7_000_000_000_000_000_000 + len(self.cloud["nodes"])),
            "acceleratorType": accelerator,
            "apiVersion": "V2",
            "state": "READY",
            "health": "HEALTHY",
            "runtimeVersion": "tpu-ubuntu2204-base",
            "networkEndpoints": [
                {
                    "ipAddress": internal,
                    "port": 8470,
                    "accessConfig": {"externalIp": external} if external else {},
                }
                for internal, external in workers
            ],
        } | fields
        self.cloud["nodes"][resource] = {k: v for k, v in node.items() if v is not None}
        self.set()
        return node

    def record_host_key(self, home, node, worker, public_key):
        """What `gcloud compute tpus tpu-vm ssh` leaves behind. Returns the key's alias."""
        kind, key, *_ = public_key.split()
        alias = f"tpu.{node['id']}-{worker}-{key[-6:]}".lower()
        (home / ".ssh").mkdir(exist_ok=True)
        with (home / ".ssh/google_compute_known_hosts").open("a") as file:
            file.write(f"{alias} {kind} {key}\n")
        return alias

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()


def _answer(folder, arguments):
    with (folder / "calls").open("a") as calls:
        calls.write(" ".join(arguments) + "\n")
    cloud = json.loads((folder / "cloud.json").read_text())
    words = [word for word in arguments if not word.startswith("-")]
    flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("-"))

    def fail(message):
        sys.exit(f"ERROR: (gcloud.{'.'.join(words[:4])}) {message}")

    def setting(name):
        return (
            flags.get(name)
            or cloud[name]
            or fail(
                "Error parsing [tpu].\nThe [tpu] resource is not properly specified.\n"
                f"Failed to find attribute [{name}]. The attribute can be set in the following "
                f"ways: \n- provide the argument `--{name}` on the command line"
            )
        )

    sys.stderr.write(cloud["warning"])
    if unknown := set(flags) - {"format", "quiet", "project", *["zone"] * ("tpus" in words)}:
        fail(f"unrecognized arguments: {unknown}")
    if cloud["hangs"]:
        signal.pause()
    if cloud["prompts"] and ("quiet" not in flags or sys.stdin.read()):
        fail("it would have waited for an answer")
    for word in words:
        if word in cloud["errors"]:
            fail(cloud["errors"][word])
        if word in cloud["output"]:
            return cloud["output"][word]

    match words:
        case ["compute", "tpus", "tpu-vm", "describe", name]:
            while (folder / "calls").read_text().count("tpu-vm describe") < cloud["together"]:
                time.sleep(0.01)
            resource = f"projects/{setting('project')}/locations/{setting('zone')}/nodes/{name}"
            document = cloud["nodes"].get(resource) or fail(
                f"NOT_FOUND: Resource '{resource}' was not found\n"
                "- '@type': type.googleapis.com/google.rpc.ResourceInfo"
            )
        case ["compute", "project-info", "describe"]:
            metadata = cloud["metadata"].get(setting("project"), {})
            items = [{"key": key, "value": value} for key, value in metadata.items()]
            document = {"commonInstanceMetadata": {"items": items} if items else {}}
        case ["compute", "os-login", "describe-profile"]:
            document = {"posixAccounts": cloud["accounts"]} if cloud["accounts"] else {}
        case _:
            fail("the stand-in has no such command")
    return json.dumps(document, indent=2) if flags.get("format") == "json" else "as: YAML"


if __name__ == "__main__":
    print(_answer(Path(sys.argv[1]), sys.argv[2:]))
