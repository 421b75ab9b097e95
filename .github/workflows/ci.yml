name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install torch's CPU build, which the simulated GPU needs
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu --constraint constraints.txt torch
      # The XLA tests use the conda that the runner comes with.
      - run: bash .ci/run
