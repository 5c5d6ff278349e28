"""On a server's PYTHONPATH, this logs the CPU of each recall: indexing what is new, ranking, choosing and counting."""

import sys
import time

from transom.engine.indexes import Indexes

_recall = Indexes.recall


def _timed(*arguments):
    began = time.thread_time()
    passages = _recall(*arguments)
    print(f"recall ms {(time.thread_time() - began) * 1000}", file=sys.stderr)
    return passages


Indexes.recall = _timed
