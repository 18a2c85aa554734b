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
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      # Only root can make the tests' hosts, which are network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" make test-long

  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          # The installs clone this repository again.
          fetch-depth: 0
      - uses: ./.github/actions/prepare
      # Lets a user who is not root make the namespace for the build with no network.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make release installs conda aarch64
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error
