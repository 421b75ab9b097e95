name: Upstream

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
    inputs:
      tag:
        description: A release of Accelerate, such as 1.16.0
        default: latest

permissions:
  contents: read

jobs:
  rebase:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    defaults:
      run:
        shell: bash  # with pipefail, so that `tee` hides no failure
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
      - name: Try the patches on the release
        env:
          TAG: ${{ inputs.tag || 'latest' }}
        run: make rebase TAG="$TAG" 2>&1 | tee "$RUNNER_TEMP/rebase.txt"
      - name: Fail if the fork is behind, so that someone hears of it
        run: |
          git diff > "$RUNNER_TEMP/rebase.patch"
          if [ -s "$RUNNER_TEMP/rebase.patch" ]; then
            echo "::error::A newer Accelerate passes every test. Read rebase.txt, then apply rebase.patch."
            exit 1
          fi
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: rebase
          path: ${{ runner.temp }}/rebase.*

  slow:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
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
      - name: Run CI with the slow cases that it leaves out
        run: QUICK='' bash .ci/run

  newest:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        library: [torch, transformers, peft, trl, bitsandbytes, deepspeed]
    env:
      LIBRARY: ${{ matrix.library }}
      ENVIRONMENT: ${{ matrix.library == 'deepspeed' && '.venv-deepspeed' || '.venv' }}
      TESTS: ${{ matrix.library == 'deepspeed' && 'test-deepspeed' || 'test test-commands' }}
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
      - run: make "$ENVIRONMENT/.ready"
      - name: Move one library to its newest release
        id: upgrade
        run: |
          if [ "$LIBRARY" = torch ]; then
            pipx run uv pip install --python .venv --torch-backend cpu --upgrade-package torch torch
          else
            DS_ACCELERATOR=cpu "$ENVIRONMENT/bin/python" -m pip install --upgrade --no-build-isolation "$LIBRARY"
          fi
          "$ENVIRONMENT/bin/python" -m pip show "$LIBRARY"
      - name: Look for every name that we rely on
        run: |
          "$ENVIRONMENT/bin/python" -m tools.uses
      - name: Look for every name that we replace, and show those whose code has changed
        if: ${{ !cancelled() && steps.upgrade.outcome == 'success' }}
        run: |
          "$ENVIRONMENT/bin/python" -m tools.catalog
          git diff tools/targets.json
      - name: Run the tests
        if: ${{ !cancelled() && steps.upgrade.outcome == 'success' }}
        run: xargs make --keep-going <<< "$TESTS"
