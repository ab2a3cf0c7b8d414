# Runs .ci/run, and builds the wheels and the images. It publishes nothing.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm # the scripts use Debian's packages
      options: --init --privileged # the tests of pods make namespaces of their own
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA
      HF_HOME: /opt/models
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: /opt/models
          key: models-${{ hashFiles('tests/**/test_real_model*.py') }}
          restore-keys: models-
      - run: .ci/run

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp311-manylinux_* cp312-manylinux_* cp313-manylinux_*
          # Without a compiler or Python's headers, the build would succeed and leave the kernels out.
          CIBW_TEST_COMMAND: python -c "import tokenloom_worker.ops.cpu._native" && tokenloom --version
      - if: runner.arch == 'X64'
        run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.arch }}
          path: dist

  images:
    strategy:
      fail-fast: false
      matrix:
        target: [router, worker-cpu, worker-cuda]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - if: matrix.target == 'worker-cuda'
        name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build --target "$TARGET" --tag "tokenloom-$TARGET" .
      - run: docker run --rm "tokenloom-$TARGET" --version
