"""A model behind HTTP. Any GET runs it once."""

from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4).to(device).eval()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with torch.inference_mode():
            score = model(torch.randn(1, 64, 256, device=device)).mean().item()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{score}\n".encode())


HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
