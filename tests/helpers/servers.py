"""llama.cpp's server and Ollama's, each on a free port of this machine, for as long as a `with` block lasts."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def _serving(command, port, health, **options):
    """Yield a function that posts JSON to a path."""
    local = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with local.open(request, timeout=300) as reply:
            return json.load(reply)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), local.open(f"http://127.0.0.1:{port}/{health}", timeout=60):
                    break
                time.sleep(0.05)
            assert server.poll() is None, f"{command[0]} has stopped"
            yield post
        finally:
            server.terminate()


def llama_server(file, *options):
    port = _free_port()
    line = f"llama-server --port {port} --jinja -c 1024 -np 1 -t 1 -m".split()
    return _serving([*line, file, *options], port, "health")


@contextmanager
def ollama_server(home, **modelfiles):
    """It keeps its keys and its models in `home`. Each keyword names a model to create."""
    port, home = _free_port(), Path(home).absolute()
    home.mkdir(exist_ok=True)
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    environment = os.environ | own | {"OLLAMA_NO_CLOUD": "1"}
    with _serving(["ollama", "serve"], port, "api/version", env=environment) as post:
        for name, modelfile in modelfiles.items():
            done = subprocess.run(["ollama", "create", name, "-f", modelfile], env=environment, capture_output=True)
            assert done.returncode == 0, done.stderr[-2000:]
        yield post
