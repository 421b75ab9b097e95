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
      - name: Make room for torch and its CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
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
