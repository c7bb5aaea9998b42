"""The estimate against what others have measured, and the manual against both."""

import pytest

from benchmarks.estimates import fit, presets
from benchmarks.estimates.architectures import CONFIGS
from lightning_hpu.diagnostics import timing
from tests.processes import ROOT

MANUAL = (ROOT / "docs" / "estimates.md").read_text()
IN_CI = ["bert-base-batch32", "t5-3b", "bloomz-7b1", "sd-generation", "sd3-2b-training-batch16"]


def test_the_constants_and_the_manuals_errors_are_those_of_the_fit():
    for card, constants in timing.FITS.items():
        assert constants == pytest.approx(fit.fitted(fit.cases(), card), rel=0.02)
    assert fit.error_table() in MANUAL


def test_models_that_were_left_out_of_the_fit_are_predicted():
    predicted = fit.left_out()
    close = [
        abs(seconds / row.seconds - 1) <= 0.25
        for row, seconds in predicted
        if row.card == "gaudi2" and "image" not in row.task
    ]
    assert sum(close) >= 0.75 * len(close)
    assert sum(fit.is_in_range(*pair) for pair in predicted) >= 0.9 * len(predicted)


def test_no_held_out_row_is_of_a_family_in_the_fit():
    fitted, held_out = (
        {getattr(CONFIGS.get(row.model), "model_type", None) for row, _ in pairs}
        for pairs in (fit.cases(), fit.held_out())
    )
    assert (len(held_out), fitted & held_out) == (10, set())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.exhaustive) for name in presets.PRESETS]
)
def test_a_preset_builds_steps_and_fits_at_full_size(name, tmp_path):
    result = presets.estimated(name, tmp_path)
    assert result.for_card("gaudi2")["fits"]
    assert presets.table_row(name, result) in MANUAL
