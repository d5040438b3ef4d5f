name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      # The test cluster needs root. sudo would replace PATH, which has Python and micromamba.
      - name: Lint and test
        run: sudo env "PATH=$PATH" .ci/run
      - name: Make the cluster's logs readable
        if: failure()
        run: sudo chmod --recursive a+rX .cache/cluster-logs || true
      - uses: actions/upload-artifact@v7
        if: failure()
        with:
          name: cluster-logs
          path: .cache/cluster-logs
          include-hidden-files: true
          if-no-files-found: ignore

  # The tests build the CPU variants on a base of their own. These are what a user builds.
  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - {image: operator, variant: cpu}
          - {image: jax, variant: tpu}
          - {image: jax, variant: gpu}
          - {image: torch-xla, variant: tpu}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Build
        env:
          ENGINE: docker
          IMAGE: ${{ matrix.image }}
          VARIANT: ${{ matrix.variant }}
        run: images/build "$IMAGE"

  chart:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Install Helm
        run: |
          micromamba create --yes --prefix "$RUNNER_TEMP/helm" --override-channels --channel conda-forge \
            "$(grep '^kubernetes-helm=' constraints/cluster.txt)"
          echo "$RUNNER_TEMP/helm/bin" >> "$GITHUB_PATH"
      - name: Lint and package
        run: |
          helm lint --strict charts/spmdjob --set image.repository=example.com/spmdjob-operator
          helm package charts/spmdjob --destination dist
      - uses: actions/upload-artifact@v7
        with:
          name: chart
          path: dist/*.tgz
          if-no-files-found: error
