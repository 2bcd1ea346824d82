name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        target: [test]
        include:
          - { python: "3.11", target: test-lowest }
          - { python: "3.11", target: test-libraries }
          - { python: "3.14", target: lint }
          - { python: "3.14t", target: test-threads }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: >-
          sudo apt-get update && sudo apt-get install --yes redis-server postgresql nginx-light
          mariadb-server libmariadb-dev pkg-config pgbouncer
      - run: make ${{ matrix.target }} PYTHON=python
