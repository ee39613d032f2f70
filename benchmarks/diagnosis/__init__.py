"""Programs with a known cause of slowness, and how often gpulab names it."""
