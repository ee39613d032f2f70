# Fails a pull request that makes a training step over 5% slower, or its peak memory 10% larger.
# Copy it to .github/workflows/. It needs a self-hosted runner that has a GPU, git and gpulab.
name: speed
on: pull_request
permissions:
  contents: read
jobs:
  compare:
    # A fork's code must not run on your own machine.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      # HEAD is the pull request merged into its base, and HEAD~1 is that base.
      - run: >
          gpulab compare HEAD~1 HEAD --host local --command "python train.py"
          --fail-above 5% --fail-memory-above 10% --out "$RUNNER_TEMP/comparison"
      - if: always()
        run: cat "$RUNNER_TEMP/comparison/comparison.md" >> "$GITHUB_STEP_SUMMARY"
