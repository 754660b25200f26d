from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import DisjointSet

from pstl_lightning.linking import link


def test_labels_link_through_one_another_and_none_links_nothing():
    families = ["a", None, "a", None, "b", "b"]
    homes = [None, None, "b", None, None, "b"]
    assert link(6, [families, homes]).tolist() == [0, 1, 0, 3, 0, 0]


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_a_group_has_the_number_of_its_first_sample(pairs):
    sets = DisjointSet(range(20))
    for pair in pairs:
        sets.merge(*pair)
    assert link(20, [], pairs).tolist() == [min(sets.subset(sample)) for sample in range(20)]
