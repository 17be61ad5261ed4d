#!/usr/bin/env bash
# Makes .venv if needed, installs the requirements, and runs one of:
#
#   bash run_all.sh demo            both methods on built-in data, beside their untrained controls
#   bash run_all.sh test [ARG..]    the tests; the arguments go to pytest
#   bash run_all.sh speed [PART..]  the benchmark
#   bash run_all.sh setup           nothing more
#
# PYTHON names the interpreter to start from (default: python3), and VENV the environment (default: .venv).
set -euo pipefail
cd "$(dirname "$0")"
venv=${VENV:-.venv}
python=$venv/bin/python

usage() {
  sed -n '2,/^set /s/^# \{0,1\}//p' run_all.sh
}

setup() {
  cmp -s requirements.txt "$venv/requirements.txt" && return # the copy marks a finished install
  local base=${PYTHON:-python3}
  if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: $base is not Python 3.11 or newer: set PYTHON to one that is" >&2
    exit 1
  fi
  [[ -x $venv/bin/pip ]] || "$base" -m venv "$venv"
  "$python" -m pip install -r requirements.txt >&2
  cp requirements.txt "$venv/requirements.txt"
}

demo() {
  mkdir -p runs
  local out images texts
  out=$(mktemp -d runs/demo-XXXX) # a new folder each time, so that the demo runs the code as it now is
  images=(--dataset glyphs --ways 5 10 20 --test-draws 10)
  texts=(--docstrings --quick --train-size 180 --test-size 150)
  "$python" baselines.py frozen "${images[@]}" --out "$out/images-untrained" >"$out/summary.txt"
  "$python" meml.py "${images[@]}" --out "$out/meml" >>"$out/summary.txt"
  echo >>"$out/summary.txt"
  "$python" baselines.py frozen "${texts[@]}" --out "$out/texts-untrained" >>"$out/summary.txt"
  "$python" meta_aug.py "${texts[@]}" --no-synonyms --out "$out/meta-aug" >>"$out/summary.txt"
  printf '\nEach method follows its untrained control. The pictures are in %s\n\n' "$out" >&2
  cat "$out/summary.txt"
}

case ${1:-} in
  setup) setup ;;
  demo) setup; demo ;;
  test) setup; "$python" -m pytest "${@:2}" ;;
  speed) setup; "$python" -m experiments.speed "${@:2}" ;;
  -h | --help) usage ;;
  *) usage >&2 && exit 2 ;;
esac
