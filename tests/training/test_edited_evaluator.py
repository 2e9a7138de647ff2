from pathlib import Path

import numpy as np
from helpers import flat_weights

import randori


def test_scores_from_before_an_edit_to_the_evaluator_are_not_compared(trainer):
    def evaluator(file, score):
        Path(file).write_text(f"def judge(agent, play): return {{'return_mean': {score}}}")
        return f"{file}:judge"

    first = trainer(config={"eval_steps": 1}, evaluator=evaluator("old.py", 100))
    first.fit(iterations=1)
    first.close()
    with randori.Trainer.resume(first.run, evaluator=evaluator("new.py", 1)) as resumed:
        resumed.fit(iterations=2)
        best = randori.load(f"{first.run}#best")
        assert np.array_equal(flat_weights(best), flat_weights(resumed.agent))
