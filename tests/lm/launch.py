"""`crossent lm` with buffers of four records, for tests that need processes of their own.

Each process notes the buffers that it takes. `DIE_AT` names one on which it is killed.
"""

import os
import signal
import sys

from crossent.cli import main
from crossent.evaluate.language_model import stream
from crossent.evaluate.language_model.reference.saving import ReferenceWriter
from crossent.evaluate.language_model.scorer import Scorer


def noted(work):
    def method(self, buffer, **options):
        with open(f"rank{os.environ.get('RANK', 0)}.log", "a") as log:
            print(work.__name__, buffer.number, file=log)
        if str(buffer.number) == os.environ.get("DIE_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        return work(self, buffer, **options)

    return method


if __name__ == "__main__":
    stream._RECORDS = 4
    Scorer.score, ReferenceWriter.save_part = noted(Scorer.score), noted(ReferenceWriter.save_part)
    main(["lm", *sys.argv[1:]])
