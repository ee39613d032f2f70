"""`gcloud compute start-iap-tunnel --listen-on-stdin`, leading to the stand-in cloud's VM."""

import argparse
import json
import os
import socket
import sys
import threading
import urllib.request

parser = argparse.ArgumentParser()
parser.add_argument("group", choices=["compute"])
parser.add_argument("command", choices=["start-iap-tunnel"])
parser.add_argument("instance")
parser.add_argument("port", choices=["22"])
parser.add_argument("--listen-on-stdin", action="store_true", required=True)
for flag in ("--project", "--zone", "--verbosity"):
    parser.add_argument(flag)
asked = vars(parser.parse_args())

where = json.dumps({key: asked[key] for key in ("project", "zone", "instance")}).encode()
with urllib.request.urlopen(f"{os.environ['STANDIN_CLOUD']}/provider/tunnel", where) as answer:
    vm = socket.create_connection(tuple(json.load(answer)))


def send():
    while data := os.read(0, 1 << 16):
        vm.sendall(data)
    vm.shutdown(socket.SHUT_WR)


threading.Thread(target=send, daemon=True).start()
while data := vm.recv(1 << 16):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
