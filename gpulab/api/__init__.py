"""What `import gpulab` gives. docs/reference/python.md describes it."""
