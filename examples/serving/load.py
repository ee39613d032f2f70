"""Sends 200 requests, one at a time, and prints the figures that gpulab reads."""

import statistics
import time
import urllib.request

times = []
for _ in range(200):
    began = time.perf_counter()
    urllib.request.urlopen("http://127.0.0.1:8000/predict").read()
    times.append(time.perf_counter() - began)
cuts = statistics.quantiles(times, n=100)
print(f"throughput: {len(times) / sum(times):.1f}")
print(f"p50: {1000 * cuts[49]:.2f} ms\np99: {1000 * cuts[98]:.2f} ms")
