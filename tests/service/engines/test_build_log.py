from pathlib import Path

from warmkiln_service.engines.build.launcher import public_tail

LOG = """compiling the graph
Traceback (most recent call last):
  File "/opt/app/venv/lib/torch/builder.py", line 3, in run
    raise CppCompileError(command)
CppCompileError: g++ -I/opt/app/include '/srv/my data/scratch/x/plan.cpp'
\x1b[31m/srv/my data/scratch/x/plan.cpp:3:1: error: no such thing\x1b[0m
"""


def test_a_caller_sees_the_errors_but_no_traceback_or_folder():
    assert public_tail(LOG, Path("/srv/my data/scratch")).splitlines() == [
        "compiling the graph",
        "CppCompileError: g++ -Iinclude 'plan.cpp'",
        "plan.cpp:3:1: error: no such thing",
    ]


def test_a_long_log_keeps_its_end():
    tail = public_tail("noise\n" * 5000 + "the cause", Path("/srv"))
    assert len(tail) <= 900
    assert tail.endswith("the cause")
