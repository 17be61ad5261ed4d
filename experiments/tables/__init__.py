"""The Python side of run_all.sh.

grid.py      every run: its name, its command, and its size at each budget
layouts.py   which runs each cell of a table is made of
claims.py    the papers' claims, each a comparison of two cells
records.py   finished runs, from a folder or from docs/records.jsonl
report.py    the pages of results and claims, which markup.py writes as Markdown or LaTeX
jobs.py      the commands that run_all.sh calls
"""
