"""Kubeconfigs, and answers that a real API server cannot be made to give on cue."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from spmdjob.client import AlreadyExists, Client, ClusterError, Invalid
from tests.jobs import manifest

PLUGIN = """
import json, os
open("calls", "a").write("x")
status = {"token": f"token-{os.path.getsize('calls')}"}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "x", "status": status}))
"""
NO_JOBS = {"items": [], "metadata": {"resourceVersion": "1"}}


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "0")
            server.requests.append(self)
            if reply := server.reply(self):
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write(json.dumps(reply[1]).encode())

        do_GET = do_POST = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply = [], lambda request: (200, NO_JOBS)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def kubeconfig(server, tmp_path, monkeypatch):
    def write(name="a", **user):
        context = {"cluster": name, "user": name, "namespace": f"of-{name}"}
        address = f"http://127.0.0.1:{server.server_port}"
        config = {
            "current-context": name,
            "contexts": [{"name": name, "context": context}],
            "clusters": [{"name": name, "cluster": {"server": address}}],
            "users": [{"name": name, "user": user or {"token": name}}],
        }
        (tmp_path / name).write_text(json.dumps(config))
        return str(tmp_path / name)

    monkeypatch.setenv("KUBECONFIG", write())
    monkeypatch.chdir(tmp_path)
    return write


def plugin(command, *arguments):
    return {"apiVersion": "client.authentication.k8s.io/v1", "command": command, "args": arguments}


@pytest.mark.parametrize(
    ("choice", "token", "namespace"),
    [({}, "a", "of-a"), ({"context": "b"}, "b", "of-b"), ({"namespace": "n"}, "a", "n")],
)
def test_the_first_of_several_kubeconfigs_chooses_as_for_kubectl(
    server, kubeconfig, monkeypatch, choice, token, namespace
):
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["absent", kubeconfig("a"), kubeconfig("b")]))
    with Client(**choice) as client:
        assert client.jobs() == []
    (request,) = server.requests
    assert request.headers["Authorization"] == f"Bearer {token}"
    assert f"/namespaces/{namespace}/" in request.path


def test_a_kubeconfig_that_cannot_be_used_says_why(kubeconfig, tmp_path):
    with pytest.raises(Invalid, match="no context named z; give --context one of: a"):
        Client(context="z")
    with pytest.raises(ClusterError, match="there is no kubeconfig at absent"):
        Client(kubeconfig="absent")
    with pytest.raises(ClusterError, match="no-such-plugin gave no credentials"):
        Client(kubeconfig=kubeconfig(exec=plugin("no-such-plugin")))
    with pytest.raises(Invalid, match="impersonates"):
        Client(kubeconfig=kubeconfig(**{"token": "t", "as": "someone"}))
    for text in ("", "[", "- 1", "a: b", "contexts: [1]"):
        (tmp_path / "broken").write_text(text)
        with pytest.raises((ClusterError, Invalid), match="broken"):
            Client(kubeconfig="broken")


def test_an_expired_token_is_renewed_by_its_plugin(server, kubeconfig):
    def reply(request):
        expired = request.headers["Authorization"] == "Bearer token-1"
        return (401, {}) if expired else (200, NO_JOBS)

    server.reply = reply
    with Client(kubeconfig=kubeconfig(exec=plugin(sys.executable, "-c", PLUGIN))) as client:
        assert client.jobs() == []
    assert server.requests[-1].headers["Authorization"] == "Bearer token-2"


def test_a_lost_answer_makes_no_second_job_and_no_false_conflict(server, kubeconfig):
    stored = []

    def reply(request):
        if request.command == "GET":
            return 200, stored[0]
        if stored:
            return 409, {"message": "it exists"}
        stored.append(request.body)
        return None

    server.reply = reply
    with Client() as client:
        job = client.submit(manifest() | {"metadata": {"generateName": "try-"}})
        assert {r.body["metadata"]["name"] for r in server.requests if r.body} == {job.name}
        with pytest.raises(AlreadyExists):
            client.submit(manifest(job.name))


def test_a_job_whose_code_is_refused_does_not_stay(server, kubeconfig, tmp_path):
    def reply(request):
        return (403, {"message": "quota"}) if "secrets" in request.path else (200, request.body)

    server.reply = reply
    with Client() as client, pytest.raises(ClusterError, match="quota"):
        client.submit(manifest(), code=tmp_path)
    assert [request.command for request in server.requests] == ["POST", "POST", "DELETE"]
    assert server.requests[0].body["spec"]["suspend"]


def test_a_cluster_without_the_chart_is_named_as_such(server, kubeconfig):
    server.reply = lambda request: (404, "404 page not found")
    with Client() as client, pytest.raises(ClusterError, match="install spmdjob's chart"):
        client.get("job")


def test_a_name_cannot_reach_another_path(server, kubeconfig):
    with Client() as client, pytest.raises(Invalid, match="cannot be a job's name"):
        client.delete("../../secrets/a")
    with Client(namespace="a/b") as client, pytest.raises(Invalid, match="cannot be a namespace"):
        client.jobs()
    assert server.requests == []
