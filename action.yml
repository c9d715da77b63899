# Gates a repository's kernels with attncheck. docs/gate.md explains it.
name: attncheck gate
description: Check attention kernels against fp64 references and a recorded baseline

inputs:
  baseline:
    description: The file that `attncheck gate --update` wrote
    default: attncheck.toml
  arguments:
    description: Further arguments of `attncheck gate`, one on each line, as in --cases=100
    default: ""
  out:
    description: The folder for the results and reports
    default: attncheck-gate

runs:
  using: composite
  steps:
    - id: source
      shell: bash
      working-directory: ${{ github.action_path }}
      run: echo "digest=$(find . -type f -print0 | sort -z | xargs -0 sha256sum | sha256sum | cut -c1-32)" >> "$GITHUB_OUTPUT"
    # The wheel takes minutes to compile, so each version is built once, for all kinds of runner.
    - id: cache
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/attncheck-wheel
        key: attncheck-${{ runner.arch }}-${{ steps.source.outputs.digest }}
    - if: steps.cache.outputs.cache-hit != 'true'
      shell: bash
      run: >
        python3 -m pip wheel --no-deps --wheel-dir "$RUNNER_TEMP/attncheck-wheel"
        --config-settings cmake.define.ATTNCHECK_EVERY_PROCESSOR=ON "$GITHUB_ACTION_PATH"
    - if: steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/attncheck-wheel
        key: ${{ steps.cache.outputs.cache-primary-key }}
    - shell: bash
      run: python3 -m pip install "$RUNNER_TEMP"/attncheck-wheel/*.whl
    - id: gate
      shell: bash
      env:
        BASELINE: ${{ inputs.baseline }}
        ARGUMENTS: ${{ inputs.arguments }}
        OUT: ${{ inputs.out }}
      run: |
        mapfile -t arguments < <(grep . <<< "$ARGUMENTS")
        status=0
        python3 -m attncheck gate --baseline "$BASELINE" --out "$OUT" --seed "$GITHUB_RUN_NUMBER" "${arguments[@]}" || status=$?
        # After a usage error, the folder may still hold an earlier run's report.
        if ((status != 2)) && [[ -f $OUT/report.md ]]; then cat "$OUT/report.md" >> "$GITHUB_STEP_SUMMARY"; fi
        exit $status
