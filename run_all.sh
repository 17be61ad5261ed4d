#!/usr/bin/env bash
# Makes .venv if needed, installs the requirements, and runs one of:
#
#   bash run_all.sh demo               both methods on built-in data, beside their untrained controls
#   bash run_all.sh test [ARG..]       the tests; the arguments go to pytest
#   bash run_all.sh speed [PART..]     the benchmark
#   bash run_all.sh [TABLE..]          every run of these tables (default: all of them), and then the report
#   bash run_all.sh slurm [TABLE..]    the same, as Slurm job arrays
#   bash run_all.sh fetch|list|report [TABLE..]    their downloads; their commands; their report alone
#   bash run_all.sh publish [--out FOLDER]         merge its runs into docs/records.jsonl, and rewrite the pages
#   bash run_all.sh setup              nothing more
#
# Those with tables take --budget paper|cpu|smoke and --seeds N. For more, and the tables' names: list --help
# PYTHON names the interpreter to start from (default: python3), and VENV the environment (default: .venv).
# That may be one of yours, such as VENV=$CONDA_PREFIX. It gets what it lacks, and keeps its torch.
set -euo pipefail
[[ ${VENV:-/} == /* ]] || VENV=$PWD/$VENV
cd "$(dirname "$0")"
venv=${VENV:-.venv}
python=$venv/bin/python

usage() {
  sed -n '2,/^set /s/^# \{0,1\}//p' run_all.sh
}

fail() {
  echo "error: $*" >&2
  exit 1
}

# installed PACKAGE: its version in the environment, or nothing.
installed() {
  "$python" -c "from importlib.metadata import version; print(version('$1'))" 2>/dev/null || true
}

setup() {
  cmp -s requirements.txt "$venv/requirements.txt" && return # the copy marks a finished install
  local base=${PYTHON:-python3} cure="set PYTHON to one that is" torch
  [[ ! -x $python ]] || base=$python cure="set VENV to another environment, or to a new folder"
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 15))' || fail "$base is not Python 3.15 or newer: $cure"
  [[ -x $python ]] || "$base" -m venv "$venv"
  torch=$(installed torch)
  if [[ -n $torch && -z $(installed torchvision) && ($torch == *+* || -d $venv/conda-meta) ]]; then
    fail "$venv has torch $torch, which PyPI's torchvision may not fit: install torchvision from where torch came"
  fi
  [[ -n $(installed pip) ]] || "$python" -m ensurepip >&2
  "$python" -m pip install -r requirements.txt ${torch:+"torch==$torch"} >&2 ||
    fail "pip could not install requirements.txt in $venv${torch:+ and keep its torch $torch}"
  cp requirements.txt "$venv/requirements.txt" 2>/dev/null || true # a shared environment may be read-only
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

grid() {
  "$python" -m experiments.tables.jobs "$@"
}

# one LIST NUMBER: a line of the list, whose last word is its run folder. The log lies beside that folder.
one() {
  eval "set -- $(sed -n "$2p" "$1")"
  local folder=${!#} status=0
  [[ ${GPUS:-0} == 0 ]] || set -- "$@" --device "cuda:$((SLOT % GPUS))"
  mkdir -p "$(dirname "$folder")"
  OMP_NUM_THREADS=${THREADS:-1} HF_HUB_OFFLINE=1 "$python" "${@:2}" >>"$folder.log" 2>&1 || status=1
  if ((status)); then echo "FAILED $folder" >&2; else echo "done $folder" >&2; fi
  return $status
}

# Sets `gpus`, `slots`, `list` (a file), and `stages`: the line numbers of the runs to do, in groups that go in turn.
prepare() {
  local plan line
  plan=$(grid plan "$@")
  read -r gpus slots <<<"$plan"
  stages=()
  while read -r line; do [[ -z $line ]] || stages+=("$line"); done < <(tail -n +2 <<<"$plan")
  [[ -z ${stages[*]:-} ]] || grid fetch "$@" || true # what is missing fails its own runs, and no others
  mkdir -p runs/lists
  list=$(mktemp runs/lists/XXXXXX)
  grid list "$@" >"$list"
}

here() {
  prepare "$@"
  local numbers options=(-n 1 -P "$slots")
  ((gpus == 0)) || options+=(--process-slot-var SLOT)
  for numbers in ${stages[@]+"${stages[@]}"}; do
    GPUS=$gpus xargs "${options[@]}" bash run_all.sh one "$list" <<<"$numbers" || true # `finish` lists the failures
  done
  rm "$list"
  grid finish "$@"
}

slurm() {
  prepare --cluster "$@"
  local numbers base indices job="" card="" options=(--parsable --requeue --open-mode=append --output="$list-%A.log")
  [[ $gpus == 0 || -n ${SBATCH_GPUS:-}${SBATCH_GRES:-} ]] || card=--gpus=1
  [[ $gpus == 0 ]] || card+=" --cpus-per-task=4" # texts are augmented on the CPU
  for numbers in ${stages[@]+"${stages[@]}"}; do
    base=$((${numbers%% *} / 1000 * 1000))
    indices=$(for number in $numbers; do printf '%d,' $((number - base)); done)
    job=$(sbatch "${options[@]}" $card ${job:+--dependency="afterany:${job%;*}"} --array="${indices%,}" \
      --wrap "GPUS=$gpus SLOT=0 THREADS=\${SLURM_CPUS_PER_TASK:-1} \
        bash run_all.sh one $list \$(($base + SLURM_ARRAY_TASK_ID))")
    echo "Submitted array $job" >&2
  done
  job=$(sbatch "${options[@]}" ${job:+--dependency="afterany:${job%;*}"} \
    --wrap "$(printf '%q ' "$python" -m experiments.tables.jobs finish "$@")")
  echo "Job $job then writes the report, and lists any failures in $list-${job%;*}.log" >&2
}

case " $* " in
  " test "* | " speed "* | " list "*) ;;
  *" -h "* | *" --help "*) usage && exit ;;
esac
case ${1:-} in
  setup) setup ;;
  demo) setup; demo ;;
  test) setup; "$python" -m pytest "${@:2}" ;;
  speed) setup; "$python" -m experiments.speed "${@:2}" ;;
  fetch | list | report | publish) setup; grid "$@" ;;
  slurm) setup; slurm "${@:2}" ;;
  one) "$@" ;; # what xargs and Slurm call
  *) setup; here "$@" ;;
esac
