from train import Settings, build, train

import trainer


def test_the_task_has_no_silent_bug():
    trainer.check(build, Settings(), loop=train)


def test_it_learns(tmp_path):
    result = train(build, Settings(out=tmp_path, steps=400))
    assert result.metrics["val/accuracy"] > 0.9
