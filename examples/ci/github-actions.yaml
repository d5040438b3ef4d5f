# Copy this to .github/workflows/train.yaml, and job.yaml to your repository's root.
# docs/ci.md says how to set the secret KUBECONFIG and the variable SPMDJOB_SOURCE.
name: Train

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# A new push cancels the run before it, and so frees its slice.
concurrency:
  group: train-${{ github.ref }}
  cancel-in-progress: true

jobs:
  train:
    runs-on: ubuntu-24.04
    timeout-minutes: 135
    env:
      JOB: train-${{ github.run_id }}-${{ github.run_attempt }}
      NAMESPACE: training
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"

      - name: Install spmdjob
        env:
          SPMDJOB_SOURCE: ${{ vars.SPMDJOB_SOURCE }}
        run: pip install "${SPMDJOB_SOURCE:?set it to a git URL of spmdjob}"

      # Outside the checkout, which `--code` sends to the hosts.
      - name: Write the kubeconfig
        id: kubeconfig
        env:
          CONTENT: ${{ secrets.KUBECONFIG }}
        run: |
          umask 077
          printenv CONTENT > "$RUNNER_TEMP/kubeconfig"
          echo "KUBECONFIG=$RUNNER_TEMP/kubeconfig" >> "$GITHUB_ENV"

      # A cancelled run signals only the step's own process, so `exec` makes that spmdjob.
      - name: Train
        run: exec spmdjob run job.yaml -n "$NAMESPACE" --set "metadata.name=$JOB" --code . --timeout 2h

      - name: Delete the job
        if: always() && steps.kubeconfig.outcome == 'success'
        run: spmdjob delete "$JOB" -n "$NAMESPACE" --ignore-not-found
