import pytest

from pstl_lightning.datamodules.class_names import describe_matches, match_classes
from pstl_lightning.networks.backbones.images import imagenet_classes

STL10 = ["airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"]


def test_classes_match_across_case_and_aliases_but_exact_names_first():
    known = ["airplane", "automobile", "sea_lion", "7", "Cat", "cat", "1"]
    wanted = ["Car", "Sea Lion", "7 - seven", "Cat", "cat", "monkey", "01", "-1"]
    assert match_classes(wanted, known) == [1, 2, 3, 4, 5, None, 6, None]


@pytest.mark.parametrize("wanted", [STL10, ["plane", "crane", "mouse", "kite"]])
def test_imagenets_other_senses_of_a_word_do_not_match(wanted):
    assert match_classes([*wanted, "goldfish"], imagenet_classes()) == [None] * len(wanted) + [1]


def test_a_plane_is_an_airplane_only_among_the_same_classes():
    assert match_classes(["plane", "car", "bird"], STL10) == [0, 2, 1]
    assert match_classes(["plane", "saw", "hammer"], STL10) == [None, None, None]


def test_a_spelling_that_fits_two_classes_matches_neither():
    assert match_classes(["CARDIGAN"], ["Cardigan", "cardigan"]) == [None]
    assert match_classes(["A", "a"], ["A", "B"]) == [0, None]


def test_matches_are_described():
    text = describe_matches(["cat", "car", "monkey"], ["automobile", "cat"], [1, 0, None])
    assert text == "matched car = automobile, cat; no match for monkey"
