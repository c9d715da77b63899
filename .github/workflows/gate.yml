# Gates each change on the host executor and, where the repository has a GPU runner, on that too.
name: gate

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: true

env:
  # Empty for a push, which gates every kernel.
  BASE: ${{ github.event.pull_request.base.sha }}

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # --changed-since needs the base
          persist-credentials: false
      - name: Gate
        run: >
          ./run gate --baseline ctest/gate/baseline.toml --device host --cases 100
          --seed "$GITHUB_RUN_NUMBER" --changed-since "$BASE" --out build/gate
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('build/gate/report.md') != '' }}
        run: cat build/gate/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gate-cpu
          path: build/gate

  gpu:
    # The repository variable GPU_RUNNER is the label of a runner with a GPU and a CUDA Toolkit.
    # Code from a fork does not get to run on it.
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    needs: cpu
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Build the base, to time against
        if: env.BASE != ''
        run: |
          git worktree add --force --detach "$RUNNER_TEMP/base" "$BASE"
          cd "$RUNNER_TEMP/base" && ./run --version
      - name: Gate
        run: >
          ./run gate --baseline ctest/gate/baseline.toml --device cuda
          ${BASE:+--previous "$RUNNER_TEMP/base/build/attncheck"}
          --seed "$GITHUB_RUN_NUMBER" --changed-since "$BASE" --out build/gate
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('build/gate/report.md') != '' }}
        run: cat build/gate/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gate-gpu
          path: build/gate
