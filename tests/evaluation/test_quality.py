from cosyexport.evaluation.error_rate import Errors
from cosyexport.evaluation.quality import Baseline, Judges, Result, Score, summarize, table


def test_a_baseline_of_an_earlier_scoring_is_scored_again_and_stays_comparable(tmp_path):
    heard = "we sold two thousand three hundred and forty five tickets"
    rows = [Score("a", 1, "task", "en", "We sold 2345 tickets.", heard, 2.0, Errors(1, 0, 3, 7), 57.1, 175.0, 0.9)]
    earlier = Result(Judges("whisper", "1", "2", scoring_version=1), {}, summarize(rows), {}, [], rows, [])
    (tmp_path / "result.json").write_text(earlier.to_json(), encoding="utf-8")
    baseline = Baseline.read(tmp_path / "result.json")
    baseline.check_comparable(Judges("whisper", "1", "2"), {"a": "task"})
    assert baseline.scores[0].errors == Errors(0, 0, 0, 10)
    assert table(earlier).split("\n")[1].split() == ["en", "1", "WER", "57.10%", "57.14%", "175.00%", "0.9000"]
