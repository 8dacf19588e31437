"""The process of one peer's turn. It reads its task, and writes its result."""

import json
import sys
from pathlib import Path

from warmkiln_service.bench.peers import Setup
from warmkiln_service.bench.peers.turn import take_turn
from warmkiln_service.bench.trial import Trial

if __name__ == "__main__":
    task = json.load(sys.stdin)
    setup = Setup(Trial(**task["trial"]), task["precision"], Path(task["folder"]), task["is_lossy"])
    print("\n" + json.dumps(take_turn(task["module"], setup, task["first_start"])))
