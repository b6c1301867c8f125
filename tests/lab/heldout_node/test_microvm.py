"""One whole run in a microVM. The slower ones are in tests/machine."""

from microvm_rig import check_digits


def test_the_digits_model_scores_the_same_in_a_microvm(in_lab):
    check_digits(in_lab)
