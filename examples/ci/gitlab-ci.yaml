# Copy this to .gitlab-ci.yml, and job.yaml to your repository's root.
# docs/ci.md says how to set the variables KUBECONFIG and SPMDJOB_SOURCE.
train:
  image: python:3.12
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  # A new pipeline cancels the one before it, and so frees its slice.
  interruptible: true
  timeout: 140m
  variables:
    JOB: train-$CI_JOB_ID
    NAMESPACE: training
    # A job that passes its own timeout skips after_script. One that passes this does not.
    RUNNER_SCRIPT_TIMEOUT: 130m
    RUNNER_AFTER_SCRIPT_TIMEOUT: 5m
  script:
    - pip install "${SPMDJOB_SOURCE:?set it to a git URL of spmdjob}"
    - exec spmdjob run job.yaml -n "$NAMESPACE" --set "metadata.name=$JOB" --code . --timeout 2h --summary summary.md
  after_script:
    # With some executors, what `script` installed is gone by now.
    - command -v spmdjob || pip install "$SPMDJOB_SOURCE"
    - spmdjob delete "$JOB" -n "$NAMESPACE" --ignore-not-found
  artifacts:
    when: always
    paths: [summary.md]
