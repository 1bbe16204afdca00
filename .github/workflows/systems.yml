# The whole suite needs Linux, for its signals. The other systems run the parts that are theirs to get wrong.
name: systems

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'Linux'
        run: python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install --editable ".[dev]"
      - if: runner.os == 'Linux'
        run: python -m pytest --numprocesses 2 --dist loadfile
      - if: runner.os != 'Linux'
        run: python -m pytest tests/test_stored.py tests/test_devices.py tests/training/test_processes.py tests/kline/candles
      - run: python -m lmtrain.run -m experiment=kline_tokenizer debug=smoke seed=1,2
      - run: python checks/gpu_check.py
